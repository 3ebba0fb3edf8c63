"""`evenstep replay`: recomputes a run's steps in one process, and checks them against its log."""

import itertools
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from evenstep.checkpoints.files import Checkpoints, DamagedCheckpoint, read_checkpoint
from evenstep.checkpoints.saving import on_host
from evenstep.checks.records import data_of
from evenstep.clock import Plateau
from evenstep.config.experiment import Experiment, build_experiment, build_trainer
from evenstep.config.factory import Factory
from evenstep.config.job import Job
from evenstep.config.saved import SavedRun
from evenstep.config.trained_on import read_trained_on
from evenstep.distributed.ranks import Ranks, pick_device
from evenstep.errors import UserError
from evenstep.loaders.base import Loaded
from evenstep.runs.fork import inherit
from evenstep.runs.resume import ResumeState, check_checkpoint
from evenstep.samplers.slicing import Slicing
from evenstep.serialization import without_numpy
from evenstep.storage import replacing
from evenstep.tracking.metrics_file import Row, finite, read_rows
from evenstep.training.loss_meter import Diverged
from evenstep.training.step import StepBatch
from evenstep.training.trainer import Trainer

_NOTHING = "The log has no loss for these steps, so nothing was checked."


@dataclass(frozen=True)
class Replay:
    step: int
    tolerance: float  # relative; `exact=true` has none
    save: Path | None
    debug: bool


@dataclass(frozen=True, kw_only=True)
class _AllRanks(Slicing):
    """Gives one process every rank's micro-batches, cut as they were at the time."""

    world_sizes: list[tuple[int, int]]  # from each position on

    def deal(self, positions: range, rank: int) -> list[range]:
        size = [size for start, size in self.world_sizes if start <= positions.start][-1]
        then = Slicing(size, self.micro_batch_size, self.group_size)
        return [each for other in range(size) for each in then.deal(positions, other)]


def replay(saved: SavedRun, job: Job, asked: Replay) -> bool:
    """Prints what it finds, and returns whether the losses are the logged ones."""
    device = pick_device("cpu" if job.config["launch"]["device"] == "cpu" else "auto")
    logged = {row["step"]: row for row in read_rows(saved.folder.metrics) if _losses(row)}
    with ExitStack() as cleanup:
        scratch = cleanup.enter_context(tempfile.TemporaryDirectory())  # for hooks that write
        cleanup.enter_context(job.in_workdir())
        factory = cleanup.enter_context(
            closing(Factory(replace(job, folder=scratch), Ranks(device=device)))
        )
        factory.trained_on = read_trained_on(job, is_saved=True)
        cleanup.enter_context(factory.torch_switches())
        experiment = _on_one_process(build_experiment(factory), saved)
        if asked.step not in experiment.plan.steps():
            last = experiment.plan.total_steps
            raise UserError(f"--step {asked.step}, but the run has steps 1 to {last:,}.")
        trainer = build_trainer(experiment)
        cleanup.callback(trainer.batches.close)
        origin = _restore_before(asked.step, trainer, experiment, saved)
        # The log holds means over several steps, so go on to the row that has this step in it.
        end = min((step for step in logged if step >= asked.step), default=asked.step)
        print(
            f"Replaying steps {trainer.step + 1:,} to {end:,} from {origin}, on the {device.type}."
        )
        tolerance = 0 if factory.settings.exact else asked.tolerance
        rows = _steps(
            trainer, end, logged, lambda batches: _inspect(trainer, batches, asked), asked.step
        )
        return _compare(rows, logged, tolerance, saved.folder.read_summary().get("error", ""))


def _on_one_process(experiment: Experiment, saved: SavedRun) -> Experiment:
    pipeline, ruler = experiment.pipeline, experiment.plan.ruler
    sizes = [
        (ruler.positions(e["step"] + 1).start, e["world_size"]) for e in saved.metadata["sittings"]
    ]
    slicing = _AllRanks(**vars(pipeline.stream.slicing), world_sizes=[(0, sizes[0][1]), *sizes])
    stream = replace(pipeline.stream, slicing=slicing)
    return replace(experiment, pipeline=replace(pipeline, stream=stream))


def _restore_before(step: int, trainer: Trainer, experiment: Experiment, saved: SavedRun) -> str:
    steps = {}
    for path in Checkpoints(saved.folder.path).folder.glob("*.pt"):
        try:
            steps[path] = read_checkpoint(path, verify=False)["step"]
        except DamagedCheckpoint as error:
            print(f"Note: {error}")
    if earlier := [path for path in steps if steps[path] < step]:
        state = read_checkpoint(path := max(earlier, key=steps.__getitem__))
        resume = ResumeState(dict(saved.metadata), checkpoint=state)
        check_checkpoint(experiment, saved.folder, resume, data_of(experiment.factory))
        trainer.restore(state)
        return path.name
    if experiment.settings.parent.run is None:
        return "the start"
    trainer.restore(inherit(experiment, data_of(experiment.factory))[0])
    if trainer.step >= step:
        raise UserError(
            f"this run is a fork that starts after step {trainer.step:,}. Replay its parent."
        )
    return "the parent's checkpoint"


def _steps(
    trainer: Trainer,
    end: int,
    logged: dict[int, Row],
    inspect: Callable[[list[Loaded]], None],
    asked: int,
) -> Iterator[Row]:
    plan, slicing = trainer.plan, trainer.batches.stream.slicing
    # Validation changes the training only through these.
    validates = trainer.hooks.methods["after_validation"] or isinstance(trainer.lr_curve, Plateau)
    trainer.start()
    if validates and trainer.step == 0 and plan.validates_first:
        trainer.validate()
    elif validates and trainer.validation_pending:
        trainer.take_scores(trainer.validate())
    trainer.batches.start(trainer.step)
    for step in range(trainer.step + 1, end + 1):
        trainer.before_step(step)
        positions = plan.ruler.positions(step)
        batches = list(itertools.islice(trainer.batches, len(slicing.deal(positions, 0))))
        if step == asked:
            inspect(batches)
        trainer.update(StepBatch(step, batches, len(batches), len(positions), next_log=0))
        for phase in trainer.phases if step == asked else ():
            if step % phase.every == 0:
                loss, weight = map(float, phase.losses.latest)
                print(f"At step {step:,}, {phase.losses.what} is {loss / (weight or math.nan)!r}.")
        trainer.read_losses_back()
        trainer.after_step(step)
        if validates and trainer.validations and plan.validation.fires_at(step):
            trainer.take_scores(trainer.validate())
        if step in logged:
            yield {"step": step, **trainer.take_metrics()}


def _inspect(trainer: Trainer, loaded: list[Loaded], asked: Replay) -> None:
    model, task, batches = (
        trainer.context.model,
        trainer.context.task,
        [batch for _, batch in loaded],
    )
    if asked.save is not None:
        records = [micro_batch.records.tolist() for micro_batch, _ in loaded]
        state = without_numpy(trainer.learned_state())[0]
        content = {"format": 1, **state, "step": asked.step, "batches": batches, "records": records}
        try:
            with replacing(asked.save) as file:
                torch.save(on_host(content), file)
        except OSError as error:
            raise UserError(f"--save {asked.save} cannot be written: {error.strerror}.") from error
        print(f"The state before step {asked.step:,}, and its micro-batches, are in {asked.save}")
    if asked.debug:
        print(
            f"Before step {asked.step:,}, with `model` ({type(model).__name__}), `task` "
            f"({type(task).__name__}) and `batches`. `b task.loss` and `c` stop inside the step."
        )
        breakpoint()


def _losses(row: Row) -> dict[str, Any]:
    return {k: v for k, v in row.items() if k.startswith("train/") and k.endswith("/loss")}


def _compare(rows: Iterator[Row], logged: dict[int, Row], tolerance: float, error: str) -> bool:
    how = f"within {100 * tolerance:g}% of" if tolerance else "equal, to the bit, to"
    compared, differing = 0, 0
    try:
        for row in rows:
            theirs = logged[row["step"]]
            for name, old in _losses(theirs).items():
                new: Any = finite(row).get(name)
                compared += 1
                if new == old or (
                    None not in (new, old) and abs(new - old) <= tolerance * abs(old)
                ):
                    continue
                if not differing:
                    print(f"At step {row['step']:,}, {name} is {new!r}, and the log has {old!r}.")
                    if row.get("lr") != theirs.get("lr"):
                        print("The LR differs too, as it does once schedule.length was changed.")
                differing += 1
    except Diverged as diverged:
        is_same = f" at step {diverged.step}." in error
        verdict = "failed there too" if is_same else "did not fail there"
        print(f"{str(diverged).capitalize()} The run {verdict}.")
        if not is_same:
            return False
        compared += 1
    if differing:
        print(f"{differing:,} of {compared:,} logged loss(es) are not {how} the log's.")
    else:
        print(f"All {compared:,} loss(es) are {how} the log's." if compared else _NOTHING)
    return compared > 0 and not differing
