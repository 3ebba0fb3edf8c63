"""`evenstep diff --why`: recomputes two runs, each with its own code, and compares their steps."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext, redirect_stdout, suppress
from dataclasses import dataclass, field
from pathlib import Path

from evenstep.checkpoints.files import Checkpoints
from evenstep.checkpoints.weights_hash import weights_hash
from evenstep.config.request import read_request
from evenstep.config.saved import SavedRun
from evenstep.distributed.ranks import Ranks
from evenstep.secret_values import scrubbing
from evenstep.tools.diff import Diff
from evenstep.tools.recompute import device_for, recomputing, with_saved_code
from evenstep.tools.trace import Events, Tracer
from evenstep.tracking.losses import Losses
from evenstep.tracking.provenance import lasting_attempts
from evenstep.training.loss_meter import Diverged
from evenstep.user_code import watch_imports


@dataclass
class _Trace:
    events: Events = field(default_factory=dict)
    weights: dict[int, str] = field(default_factory=dict)  # their hash after each step
    repeats: bool = True  # whether its losses were the run's own


def find_cause(a: SavedRun, b: SavedRun, found: Diff, trusts: bool) -> str | None:
    """None if the runs are the same."""
    if found.first_step is None and found.has_same_weights:
        return "the validation's data, code or cut: training is the same" if found.scores else None
    step = found.first_step or min(found.last_steps)
    if found.first_step is None and (step == 0 or step != max(found.last_steps)):
        return f"they are the same up to step {step}, where one of them ends"
    starts = _common_checkpoints(a, b, step - 1)

    def trace(steps: range) -> list[_Trace]:
        # A process for each, since they import other code under the same names.
        found = []
        for run, start in zip((a, b), starts, strict=True):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                found.append(process.submit(_trace, run.folder.path, start, steps, trusts).result())
        return found

    ours, theirs = trace(range(step - 1, step + 1))
    repeats = {"A": ours.repeats, "B": theirs.repeats}
    # A loss may be slow to show that the weights differ.
    parted = [n for n, own in ours.weights.items() if theirs.weights.get(n, own) != own]
    if parted and parted[0] < step - 1 and not _first_difference(ours.events, theirs.events, 0):
        ours, theirs = trace(range(parted[0], parted[0] + 1))
    cause = _first_difference(ours.events, theirs.events, step)
    if not (lost := " and ".join(name for name, does in repeats.items() if not does)):
        return cause or f"not found: up to step {step}, all that both runs have by name is equal"
    caveat = f"recomputing {lost} here does not give the recorded losses"
    if cause:
        return f"{cause}. But {caveat}, so something else may come first"
    if found.data:
        return f"step {step}: the batch. The data has changed since, and {caveat}"
    return (
        f"step {step}: nothing that one process can repeat. The runs agree here, and {caveat}. So "
        "it is the ranks, devices or packages, compile, or a draw or an input that is not seeded"
    )


def _first_difference(ours: Events, theirs: Events, last: int) -> str | None:
    for (step, what, _), x, y in ((key, ours[key], theirs[key]) for key in ours if key in theirs):
        if x.digest != y.digest and step <= last:
            detail = x.detail if x.detail == y.detail else f"{x.detail} in A, {y.detail} in B"
            return (f"step {step}: " if step else "") + what + (f" ({detail})" if detail else "")
    return None


def _common_checkpoints(a: SavedRun, b: SavedRun, before: int) -> tuple[Path | None, Path | None]:
    """The last ones with the same weights, or else the runs' starts."""
    ours, theirs = (
        {
            (state["step"], state.get("weights_hash")): path
            for path, state in Checkpoints(run.folder.path).readable().items()
            if state["step"] < before and state.get("weights_hash")
        }
        for run in (a, b)
    )
    common = max(ours.keys() & theirs.keys(), default=None)
    return (None, None) if common is None else (ours[common], theirs[common])


def _trace(folder: Path, start: Path | None, steps: range, trusts: bool) -> _Trace:
    watch_imports()
    saved, trace, last = SavedRun.open(folder), _Trace(), steps[-1]
    recorded = Losses.read(saved.folder.losses)
    with ExitStack() as cleanup:
        cleanup.enter_context(redirect_stdout(scrubbing(sys.stderr)))  # stdout may be JSON
        if "code" in lasting_attempts(saved.metadata, last, last)[-1]:
            cleanup.enter_context(with_saved_code(saved, last, trusts))
        else:
            print(f"Note: {saved.folder} is older than code/, so it is recomputed with today's.")
        # Compiled code would pass the hooks by.
        (job,) = saved.same_run(read_request(["compile=false", *["--trust"] * trusts]))
        ranks = Ranks(device=device_for(saved, job))
        run = cleanup.enter_context(recomputing(saved, job, ranks, last))
        run.start_from(start)
        tracer = Tracer(run.experiment, run.trainer)
        if run.trainer.step == 0:
            tracer.note_first_weights()
        with suppress(Diverged):
            for step, losses, _ in run.steps(
                last,
                lambda batch: tracer.tracing(batch) if batch.number in steps else nullcontext(),
            ):
                trace.weights[step] = weights_hash(tracer.weights(), {})
                trace.repeats &= recorded.at(step) in ({}, losses)
                for loss in losses.values() if step in steps else ():
                    tracer.note("the task's loss, from the same outputs", loss, repr(loss))
    trace.events = tracer.events
    return trace
