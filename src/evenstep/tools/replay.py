"""`evenstep replay`: recomputes a run's steps, and says whether anything has moved."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from evenstep.checkpoints.files import Checkpoints
from evenstep.checkpoints.saving import on_host
from evenstep.checkpoints.weights_hash import tensor_hash
from evenstep.checks.records import data_of
from evenstep.config.job import Job, Outcome
from evenstep.config.saved import SavedRun
from evenstep.distributed.ranks import Ranks
from evenstep.dtensors import whole
from evenstep.errors import SharedError
from evenstep.serialization import without_numpy
from evenstep.sources.advice import listed
from evenstep.sources.contents import changes
from evenstep.storage import replacing, writing_output
from evenstep.tools.recompute import Recomputation, checkpoint_before, recomputing
from evenstep.tools.record_losses import print_record_losses
from evenstep.tracking.losses import Losses
from evenstep.tracking.metrics_file import Row, read_rows
from evenstep.tracking.provenance import device_name, lasting_attempts
from evenstep.tracking.saved_code import changed_since
from evenstep.training.loss_meter import Diverged
from evenstep.training.step import StepBatch

_TOLERANCE = 0.01  # where the bits need not repeat


@dataclass(frozen=True)
class Replay:
    run: str
    step: int | None  # None is the whole run
    tolerance: float | None  # relative
    save: str | None
    debug: bool


def replay(job: Job, ranks: Ranks) -> Outcome:
    """Prints what it finds. It has `failed` if anything has moved."""
    assert job.replay is not None
    asked = Replay(**job.replay)
    saved = SavedRun.open(asked.run)
    recorded = Losses.read(saved.folder.losses)
    rows = {row["step"]: row for row in read_rows(saved.folder.metrics)}
    logged = [step for step, row in rows.items() if _losses(row)]
    last = asked.step or max([recorded.last_step, *logged, 1])
    with ExitStack() as cleanup:
        if not ranks.is_rank_zero:
            cleanup.enter_context(redirect_stdout(None))
        run = cleanup.enter_context(recomputing(saved, job, ranks, last))
        if last not in run.trainer.plan.steps():
            total = run.trainer.plan.total_steps
            raise SharedError(f"--step {last}, but the run has steps 1 to {total:,}.")
        origin = run.start_from(checkpoint_before(saved, last) if asked.step else _start(saved))
        if (first := run.trainer.step + 1) > last:
            raise SharedError(
                f"this run is a fork that starts after step {first - 1:,}. Replay its parent."
            )
        if not recorded.at(last):  # an older run has only means, so go on to the next
            last = min((step for step in logged if step >= last), default=last)
        place = f"{ranks.world_size} ranks" if ranks.world_size > 1 else f"the {ranks.device.type}"
        print(f"Replaying steps {first:,} to {last:,} from {origin}, on {place}.")
        _note_changes(run)
        tolerance = _tolerance(run, first, last) if asked.tolerance is None else asked.tolerance
        verdict = _Verdict(tolerance)
        _compare(run, last, asked, recorded, rows, verdict)
        return Outcome("finished" if ranks.broadcast(verdict.announce()) else "failed")


class _Verdict:
    def __init__(self, tolerance: float) -> None:
        self.tolerance, self.moved = tolerance, ""
        self.losses: set[tuple[int, str]] = set()
        self.others: set[str] = set()  # what else was compared

    def compare(self, step: int, now: dict[str, float], then: Row, source: str) -> None:
        for name, old in then.items():
            new = now.get(name, math.nan)
            if name.startswith("train/"):
                self.losses.add((step, name))
            is_same = new == old or (old is None and not math.isfinite(new))
            is_near = old is not None and abs(new - old) <= self.tolerance * abs(old) < math.inf
            if not (is_same or is_near or self.moved):
                self.moved = f"At step {step:,}, {name} is {new!r}, and {source} has {old!r}."

    def announce(self) -> bool:
        how = f"within {100 * self.tolerance:g}% of" if self.tolerance else "equal, to the bit, to"
        more = f" So are {' and '.join(sorted(self.others))}." if self.others else ""
        if self.moved:
            print(f"{self.moved}\nThe replay is not {how} the run.")
        elif self.losses:
            print(f"All {len(self.losses):,} loss(es) are {how} the run's.{more}")
        else:
            print("The run has no loss for these steps, so nothing was checked.")
        return bool(self.losses) and not self.moved


def _compare(
    run: Recomputation,
    last: int,
    asked: Replay,
    recorded: Losses,
    rows: dict[int, Row],
    verdict: _Verdict,
) -> None:
    is_strict = verdict.tolerance == 0
    around = partial(_inspecting, run, asked)
    try:
        for step, losses, scores in run.steps(last, around, is_strict and asked.step is None):
            for name, loss in losses.items() if step == asked.step else ():
                print(f"At step {step:,}, {name} is {loss!r}.")
            verdict.compare(step, losses, recorded.at(step), "the run")
            if means := _losses(row := rows.get(step, {})):
                verdict.compare(step, run.trainer.take_metrics(), means, "the log")
            if is_strict and (then := {name: row[name] for name in scores if name in row}):
                verdict.compare(step, scores, then, "the log")
                verdict.others.add("the validation scores")
            if verdict.moved and asked.step is None:
                return
    except Diverged as diverged:
        is_same = f" at step {diverged.step}." in run.saved.folder.read_summary().get("error", "")
        text = f"{str(diverged).capitalize()} The run "
        verdict.losses.add((diverged.step, ""))
        if is_same:
            print(f"{text}failed there too.")
        else:
            verdict.moved = verdict.moved or f"{text}did not fail there."
        return
    if is_strict and not verdict.moved:
        _compare_weights(run, verdict)


def _compare_weights(run: Recomputation, verdict: _Verdict) -> None:
    """No loss shows the last update. They are found by content, so a module may be renamed."""
    saves = Checkpoints(run.saved.folder.path).readable()
    path = next((each for each in saves if saves[each]["step"] == run.trainer.step), None)
    if path is None:
        return
    weights = run.trainer.state_dict()["model"].values()
    now = {tensor_hash(whole(each)) for each in weights if torch.is_tensor(each)}
    for name, tensor in saves[path]["model"].items():
        if torch.is_tensor(tensor):
            verdict.others.add("the weights")
            if tensor_hash(tensor) not in now:
                verdict.moved = f"After step {run.trainer.step:,}, {name} is not {path.name}'s."
                return


def _start(saved: SavedRun) -> Path | None:
    """A run that was lengthened had other rates before, which its config no longer gives."""
    if not (changed := [each for each in saved.metadata.get("lengthened", ()) if each]):
        return None
    print(f"Note: schedule.length changed at step {changed[-1]}, so earlier steps had other rates.")
    since = changed[-1] if isinstance(changed[-1], int) else 0
    saves = Checkpoints(saved.folder.path).readable().items()
    return next((path for path, state in saves if state["step"] >= since), None)


def _note_changes(run: Recomputation) -> None:
    if edited := changed_since(run.saved.metadata):
        print(f"Note: This code differs from what trained the run: {listed(edited, 8)}.")
    now = run.experiment.pipeline.fingerprint | data_of(run.experiment.factory)
    if changed := changes(Checkpoints(run.saved.folder.path).fingerprints(), now):
        print(f"Note: The data differs from the run's, in its {listed(changed)}.")


def _tolerance(run: Recomputation, first: int, last: int) -> float:
    settings, ranks = run.experiment.settings, run.trainer.ranks
    now: dict[str, Any] = {"device": device_name(ranks.device), "torch": str(torch.__version__)}
    if not settings.exact:
        now["world_size"] = ranks.world_size
        now |= {"threads": torch.get_num_threads()} if ranks.device.type == "cpu" else {}
    causes = [
        f"its {key.replace('_', ' ')} was {attempt[key]}, and here it is {value}"
        for attempt in lasting_attempts(run.saved.metadata, first, last)
        for key, value in now.items()
        if attempt.get(key, value) != value
    ]
    if not settings.exact and "threads" not in lasting_attempts(run.saved.metadata, first)[0]:
        causes.append("it is too old to say on which device and threads it ran")
    if ranks.device.type != "cpu" and not (settings.exact or settings.deterministic):
        causes.append("a GPU repeats them only with deterministic=true")
    if causes:
        print(f"The run's bits need not repeat, so the tolerance is 1%: {causes[0]}.")
    return _TOLERANCE if causes else 0


@contextmanager
def _inspecting(run: Recomputation, asked: Replay, step: StepBatch) -> Iterator[None]:
    if step.number == asked.step:
        if run.trainer.ranks.is_rank_zero:
            print_record_losses(run.experiment, step.number)
        _save_and_debug(run, asked, step)
    yield


def _save_and_debug(run: Recomputation, asked: Replay, step: StepBatch) -> None:
    model, task = run.trainer.context.model, run.trainer.context.task
    batches = [batch for _, batch in step.micro_batches]
    if asked.save is not None:
        records = [micro_batch.records.tolist() for micro_batch, _ in step.micro_batches]
        state = without_numpy(dict(run.trainer.state_dict()))[0]
        content = {"format": 1, **state, "step": asked.step, "batches": batches, "records": records}
        with writing_output(f"--save {asked.save}"):
            with replacing(Path(asked.save)) as file:
                torch.save(on_host(content), file)
        print(f"The state before step {asked.step:,}, and its micro-batches, are in {asked.save}")
    if asked.debug:
        print(
            f"Before step {asked.step:,}, with `model` ({type(model).__name__}), `task` "
            f"({type(task).__name__}) and `batches`. `b task.loss` and `c` stop inside the step."
        )
        breakpoint()


def _losses(row: Row) -> Row:
    return {k: v for k, v in row.items() if k.startswith("train/") and k.endswith("/loss")}
