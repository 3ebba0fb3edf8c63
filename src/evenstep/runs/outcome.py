"""Records and prints how a run has ended."""

import shlex
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from evenstep.config.factory import Factory
from evenstep.config.job import Job, Outcome
from evenstep.distributed.ranks import Ranks
from evenstep.errors import SharedError, UserError
from evenstep.reports.page import write_run_page
from evenstep.runs.run_files import save_late_imports
from evenstep.tracking.console import scores_text
from evenstep.tracking.run_folder import RunFolder, Status, command
from evenstep.training.loss_meter import Diverged
from evenstep.training.trainer import Trainer

_SAVERS = "precision=bf16, parallel.activation_checkpointing=true or parallel=fsdp"


@contextmanager
def recording_failure(trainer: Trainer, folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except Diverged as diverged:
        error = SharedError(
            f"{diverged}\nNo checkpoint was saved in that state. To see the step's records: "
            f"{command('show', folder)} --step {diverged.step}\n"
            "A lower optimizer.lr or clip_grad_norm=1 may help, and a fork can leave steps out "
            "with skip_steps."
        )
        _finish(trainer, folder, "failed", str(error))
        raise error from diverged
    except Exception as error:
        _finish(
            trainer, folder, "failed", str(error) if isinstance(error, UserError) else repr(error)
        )
        raise


def record_outcome(trainer: Trainer, folder: RunFolder, status: Status) -> Outcome:
    summary, info = _finish(trainer, folder, status), trainer.tracker.console.info
    with trainer.ranks.share_errors():
        _finish_mirror(trainer)
    if advice := trainer.tracker.throughput.advice():
        info(advice)
    if status == "pruned":
        info(
            f"Pruned at step {trainer.step}. To finish it all the same: {command('resume', folder)}"
        )
    elif status == "interrupted":
        info(f"Saved and stopped at step {trainer.step}. To resume: {command('resume', folder)}")
        if trainer.saver.mirror is not None:
            info(
                f"On another machine: evenstep resume {shlex.quote(str(trainer.saver.mirror.url))}"
            )
    else:
        cause = "a hook called stop()" if trainer.stopped else "early stopping: best.patience"
        early = f" ({cause})" if trainer.step < trainer.plan.total_steps else ""
        info(f"Finished at step {trainer.step}{early}.{_result(summary, folder)}")
    return Outcome(status, trainer.ranks.broadcast(_objective(summary)))


def record_hang(trainer: Trainer, folder: RunFolder, error: Exception) -> None:
    """It asks nothing of the loggers, which may be the cause."""
    summary = trainer.tracker.summary("failed", trainer.step, trainer.best.summary())
    trainer.tracker.console.log_only(f"Failed: {error}")
    with suppress(OSError):
        folder.write_last_summary(summary | {"error": str(error)})


@contextmanager
def explained_errors(factory: Factory) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        for loader in factory.loaders:
            if clearer := loader.explain(error):
                raise clearer from error
        if clearer := _explained_by_device(error, factory):
            raise clearer from error
        raise


def _explained_by_device(error: Exception, factory: Factory) -> UserError | None:
    settings, cause = factory.settings, str(error).partition("\n")[0]
    if isinstance(error, RuntimeError) and "mixed torch.Tensor and DTensor" in cause:
        own = [f for f in traceback.extract_tb(error.__traceback__) if "/torch/" not in f.filename]
        return UserError(
            f"{own[-1].filename}, line {own[-1].lineno}, uses a weight while FSDP has it sharded."
            "\nCall a block as a whole, or name larger ones with parallel.blocks. In a hook, run "
            "the model inside `with context.evaluating():`."
        )
    if isinstance(error, RuntimeError) and "does not have a deterministic implementation" in cause:
        return UserError(
            f"{cause.split()[0]} is not repeatable on this device, which deterministic and exact "
            "need.\nReplace it, as adaptive pooling by a mean, or bilinear by nearest resizing."
        )
    if isinstance(error, RuntimeError) and "Expected to have finished reduction" in cause:
        return UserError(
            "the loss does not use every parameter that is trained, and DDP waits for their "
            "gradients.\nSet find_unused_parameters=true, or remove or freeze what is not used."
        )
    if type(error).__name__ == "FailOnRecompileLimitHit":
        return UserError(
            "exact=true compiles each shape of input apart, and the model has met too many.\nPad "
            "the inputs to a few sizes, or set compile=false."
        )
    if not isinstance(error, torch.OutOfMemoryError):
        return None
    frames = traceback.extract_tb(error.__traceback__)
    size, key = settings.micro_batch_size, "micro_batch_size"
    if any(frame.name == "gather" and "validation" in frame.filename for frame in frames):
        size, key = settings.val_batch_size or size, "val_batch_size"
    size = size or -(-settings.batch_size // factory.world_size)
    fix = f"Try {key}={size // 2}" if size > 1 else f"Even one record is too much. Try {_SAVERS}"
    if key == "micro_batch_size" and size > 1:
        fix += ", which keeps batch_size. `evenstep profile` finds the largest that fits"
    return UserError(f"out of memory with {size} record(s) at a time: {cause}\n{fix}.")


def already_finished(
    summary: dict[str, Any], notes: list[str], folder: RunFolder, job: Job, ranks: Ranks
) -> Outcome:
    if ranks.is_rank_zero and not job.side_by_side:
        print(f"This run has finished already.{_result(summary, folder)}")
        for note in notes:
            print(f"Note: {note} To train with that, use another hydra.run.dir.")
    return Outcome("finished", _objective(summary))


def _finish(
    trainer: Trainer, folder: RunFolder, status: Status, error: str | None = None
) -> dict[str, Any]:
    trainer.watchdog.stand_down()
    try:
        trainer.saver.wait()  # one may be under way if the run has failed
    except Exception as cause:
        trainer.tracker.console.info(f"Warning: {cause}")
    summary = trainer.tracker.summary(status, trainer.step, trainer.best.summary())
    if error is not None:
        summary["error"] = error
        trainer.tracker.console.log_only(f"Failed: {error}")
    try:
        with suppress(UserError):
            trainer.log_losses()  # after a failure, up to the step that diverged
        trainer.tracker.finish(summary)
        if trainer.ranks.is_rank_zero:
            with folder.writing():
                save_late_imports(folder)
                write_run_page(folder)
    except (OSError, UserError) as cause:
        if error is None:  # otherwise the first error says more, such as that the disk is full
            reason = str(cause).partition("\n")[0]
            trainer.tracker.console.info(f"Warning: the summary or the page is missing: {reason}")
    if error is not None:
        with suppress(UserError):
            _finish_mirror(trainer)
    return summary


def _finish_mirror(trainer: Trainer) -> None:
    if trainer.saver.mirror is not None:
        trainer.saver.mirror.finish(trainer.saver.checkpoints.files_to_mirror())


def _result(summary: dict[str, Any], folder: RunFolder) -> str:
    lines = [f" {scores_text(summary['last'])}".rstrip()]
    lines += filter(None, [scores_text(summary["last"], "test")])
    if (best := summary["best"]) and best["step"] != summary["step"]:
        lines.append(f"Best: {best['metric']} {best[best['metric']]:.4f}, at step {best['step']}")
    elif not best and "val/records" in summary["last"]:
        lines.append("There is no best.pt: the best metric was never reported as a number.")
    if summary.get("weights_hash"):
        lines.append(f"Weights: {summary['weights_hash']}")
    return "\n".join([*lines, f"The run is in {folder}"])


def _objective(summary: dict[str, Any]) -> float | None:
    """The best value of the chosen metric or, with no validation, the last training loss."""
    if best := summary.get("best"):
        return best[best["metric"]]
    last = summary.get("last", {})
    return None if any(name.startswith("val/") for name in last) else last.get("train/loss")
