"""Runs the loop, and records and prints how it ended."""

from typing import Any

from evenstep.config.job import Outcome
from evenstep.distributed.ranks import Ranks
from evenstep.errors import SharedError, UserError
from evenstep.experiment.wiring import Experiment
from evenstep.reports.comparison import Comparison
from evenstep.reports.page import write_page
from evenstep.tracking.console import scores_text
from evenstep.tracking.run_folder import RunFolder, Status, command
from evenstep.training.loop import train
from evenstep.training.loss_meter import Diverged
from evenstep.training.run import Run


def train_to_outcome(
    experiment: Experiment, run: Run, folder: RunFolder, save_first: bool
) -> Outcome:
    try:
        if save_first:
            run.save()
        status = train(run)
    except Exception as raised:
        error = _explained(raised, experiment, folder)
        _finish(run, folder, "failed", str(error) if isinstance(error, UserError) else repr(error))
        if error is raised:
            raise
        raise error from raised
    summary, info = _finish(run, folder, status), run.tracker.console.info
    if advice := run.tracker.throughput.advice():
        info(advice)
    if status == "interrupted":
        info(f"Saved and stopped at step {run.step}. To resume: {command('resume', folder)}")
    else:
        early = " (early stopping: best.patience)" if run.step < run.plan.total_steps else ""
        info(f"Finished at step {run.step}{early}.{_result(summary, folder)}")
    return Outcome(status, run.ranks.broadcast(_objective(summary)))


def already_finished(summary: dict[str, Any], folder: RunFolder, ranks: Ranks) -> Outcome:
    if ranks.is_rank_zero:
        print(f"This run has finished already.{_result(summary, folder)}")
    return Outcome("finished", _objective(summary))


def _explained(error: Exception, experiment: Experiment, folder: RunFolder) -> Exception:
    if isinstance(error, Diverged):
        return SharedError(
            f"{error}\nNo checkpoint was saved in that state. To see the step's records: "
            f"{command('show', folder)} --step {error.step}\n"
            "A lower optimizer.lr, or clip_grad_norm=1, may help."
        )
    for loader in experiment.factory.loaders:
        if clearer := loader.explain(error):
            return clearer
    return error


def _finish(
    run: Run, folder: RunFolder, status: Status, error: str | None = None
) -> dict[str, Any]:
    summary = run.tracker.summary(status, run.step, run.best.summary())
    if error is not None:
        summary["error"] = error
        run.tracker.console.log_only(f"Failed: {error}")
    try:
        run.tracker.finish(summary)
        if run.ranks.is_rank_zero:
            write_page(Comparison(folder.path))
    except OSError:
        if error is None:  # otherwise the first error says more, such as that the disk is full
            raise
    return summary


def _result(summary: dict[str, Any], folder: RunFolder) -> str:
    lines = [f" {scores_text(summary['last'])}".rstrip()]
    if (best := summary["best"]) and best["step"] != summary["step"]:
        lines.append(f"Best: {best['metric']} {best[best['metric']]:.4f}, at step {best['step']}")
    return "\n".join([*lines, f"The run is in {folder}"])


def _objective(summary: dict[str, Any]) -> float | None:
    """The best value of the chosen metric or, with no validation, the last training loss."""
    best = summary.get("best")
    return best[best["metric"]] if best else summary.get("last", {}).get("train/loss")
