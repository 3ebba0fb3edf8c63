"""One rank's sitting: from opening the run's folder until the run finishes, stops or fails."""

import os
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from evenstep.commands.config.building import build
from evenstep.commands.config.job import Job, Outcome, environment
from evenstep.commands.describing import describe
from evenstep.commands.experiment import Experiment
from evenstep.commands.running.continuing import Earlier, check_state, look_at
from evenstep.commands.running.forking import inherit
from evenstep.errors import SharedError, UserError
from evenstep.tracking.comparison import Comparison
from evenstep.tracking.console import Console, scores_text
from evenstep.tracking.page import write_page
from evenstep.tracking.picture import draw_batch
from evenstep.tracking.provenance import record_code
from evenstep.tracking.run_folder import RunFolder, Status, command
from evenstep.tracking.tracker import RunInfo, Tracker
from evenstep.training.batches import Batches
from evenstep.training.best import Best
from evenstep.training.checkpoints import Checkpoints
from evenstep.training.loop import train
from evenstep.training.losses import Diverged
from evenstep.training.ranks import Ranks
from evenstep.training.run import Run
from evenstep.training.stopping import Stop


def sit(job: Job, ranks: Ranks) -> Outcome:
    with ExitStack() as cleanup:
        return _Sitting(job, ranks, cleanup).run()


class _Sitting:
    def __init__(self, job: Job, ranks: Ranks, cleanup: ExitStack) -> None:
        self.job, self.ranks, self.cleanup = job, ranks, cleanup
        self.folder = RunFolder(Path(job.folder))
        cleanup.enter_context(job.surroundings())
        self.experiment = Experiment(job, ranks)
        self.checkpoints = Checkpoints(self.folder.path, self.experiment.settings.checkpoint.keep)
        self.console = Console(self.folder.log if ranks.is_first else None, job.live)
        self.inherited: dict[str, Any] | None = None  # from a parent's checkpoint
        cleanup.callback(self.experiment.close)

    def run(self) -> Outcome:
        earlier = self._claim_folder()
        if earlier.finished is not None:
            if self.ranks.is_first:
                print(f"This run has finished already.{self._result(earlier.finished)}")
            return Outcome("finished", objective_of(earlier.finished))
        if self.experiment.settings.deterministic:
            self._be_deterministic()
        plan = self._prepare(earlier)
        run = self._assemble(earlier)
        self.ranks.maximum([0])  # from here on every rank can save, so a signal waits for that
        with run.stop.listening():
            with self.ranks.together():
                if self.ranks.is_first:
                    self._begin(run, plan, earlier)
            return self._train(run, self._must_save(earlier))

    def _must_save(self, earlier: Earlier) -> bool:
        """`last.pt` is to be where the run goes on from, and not a parent's or an older file."""
        behind = earlier.state is not None and self.checkpoints.last_step is None
        return self.ranks.broadcast(behind or self.inherited is not None)

    def _claim_folder(self) -> Earlier:
        earlier = Earlier()
        with self.ranks.together():
            if self.ranks.is_first:
                self.cleanup.enter_context(self.folder.locked())
                earlier = look_at(self.folder, self.job, self.checkpoints)
        # Sent rather than read, since the other nodes may not see the folder.
        return Earlier(**self.ranks.broadcast(vars(earlier)))

    def _be_deterministic(self) -> None:
        workspace = os.environ.get("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        self.cleanup.enter_context(environment({"CUBLAS_WORKSPACE_CONFIG": workspace}))
        before = torch.are_deterministic_algorithms_enabled()
        self.cleanup.callback(torch.use_deterministic_algorithms, before)
        torch.use_deterministic_algorithms(True)

    def _prepare(self, earlier: Earlier) -> dict[str, Any]:
        experiment, ranks = self.experiment, self.ranks
        # One rank on each node downloads and indexes, and the rest find it done.
        for first in (True, False):
            with ranks.together():
                if (ranks.local_rank == 0) == first:
                    plan = describe(experiment)
                    _ = experiment.config, experiment.fingerprint
                    experiment.prepare_loaders()
        with ranks.together():
            if ranks.is_first and earlier.state is not None:
                earlier.notes += check_state(experiment, self.folder, earlier.state)
            elif ranks.is_first and experiment.settings.parent.run is not None:
                self.inherited, parent, notes = inherit(experiment)
                earlier.about["parent"] = parent
                earlier.notes += notes
        self.inherited = ranks.broadcast(self.inherited)
        return plan

    def _assemble(self, earlier: Earlier) -> Run:
        experiment, plan = self.experiment, self.experiment.plan
        with self.ranks.together():
            best = Best(experiment.settings.best, experiment.task, plan)
        batches = Batches(experiment.stream, experiment.loader, self.ranks.device)
        self.cleanup.callback(batches.close)
        run = Run(
            plan,
            experiment.curve,
            experiment.learner,
            batches,
            experiment.validation,
            best,
            self.checkpoints,
            Tracker(plan, self.console),
            Stop(self.ranks, self.job.deadline, plan.checkpoint_seconds),
            experiment.fingerprint,
        )
        if (state := earlier.state or self.inherited) is not None:
            try:
                run.load_state_dict(run.state_dict() | state)
            except (RuntimeError, ValueError) as error:
                raise SharedError(f"the checkpoint does not fit the model: {error}") from error
        self._compare_ranks()
        return run

    def _compare_ranks(self) -> None:
        probe = None
        with self.ranks.together():
            if self.ranks.world_size > 1 and hasattr(self.experiment.loader, "probe"):
                probe = self.experiment.loader.probe()
        first, *others = self.ranks.gather([probe, self.experiment.fingerprint])
        if any(other != first for other in others):
            raise SharedError(
                "the ranks do not see the same records in the same order.\nThe dataset and the "
                "sampler must not split or seed themselves by rank: evenstep slices for them."
            )

    def _begin(self, run: Run, plan: dict[str, Any], earlier: Earlier) -> None:
        job, folder, experiment = self.job, self.folder, self.experiment
        was_finished = folder.read("summary").get("status") == "finished"
        if was_finished and self.checkpoints.last_step is not None:
            self.checkpoints.preserve_last(f"finished-step-{self.checkpoints.last_step}.pt")
        self.checkpoints.remove_partial_files()
        about: dict[str, Any] = {"id": uuid.uuid4().hex[:12], "parent": None, "sittings": []}
        about |= earlier.about
        number = len(about["sittings"]) + 1
        code = record_code(folder.path, f"-{number}" if number > 1 else "")
        about["sittings"].append({"step": run.step, "world_size": self.ranks.world_size, **code})
        folder.write("summary", run.tracker.summary("running", run.step, run.best.summary()))
        folder.write("run", about | job.about() | {"facts": experiment.facts})
        folder.write_config(experiment.config)
        folder.write("plan", plan)

        say = self.console.say
        say("\n".join([plan["text"], *(f"Note: {note}" for note in earlier.notes)]))
        say(f"Resuming {folder} at step {run.step}" if earlier.state else f"Writing to {folder}")
        loggers = {k: v for k, v in build(experiment.settings.logger, "logger").items() if v}
        group = job.sweep and Path(job.sweep).name
        has_epochs = plan["records_per_epoch"] is not None
        info = RunInfo(
            folder, about["id"], job.name, group, experiment.config, run.step, has_epochs, say
        )
        run.tracker.start(info, loggers, resumed=earlier.state is not None)
        if not folder.picture.exists():
            augment = experiment.augment
            run.batches.on_first = lambda batch: draw_batch(batch, augment, folder.picture)

    def _train(self, run: Run, must_save: bool) -> Outcome:
        try:
            if must_save:
                run.save()
            status = train(run)
        except Exception as raised:
            error = self._explained(raised)
            self._end(run, "failed", str(error) if isinstance(error, UserError) else repr(error))
            if error is raised:
                raise
            raise error from raised
        summary = self._end(run, status)
        if advice := run.tracker.pace.advice():
            self.console.say(advice)
        if status == "interrupted":
            resume = command("resume", self.folder)
            self.console.say(f"Saved and stopped at step {run.step}. To go on: {resume}")
        else:
            early = " (best.patience ran out)" * (run.step < run.plan.total_steps)
            self.console.say(f"Finished at step {run.step}{early}.{self._result(summary)}")
        return Outcome(status, self.ranks.broadcast(objective_of(summary)))

    def _explained(self, error: Exception) -> Exception:
        if isinstance(error, Diverged):
            return SharedError(
                f"{error}\nNo checkpoint holds that. To see the step's records: "
                f"{command('show', self.folder)} --step {error.step}\n"
                "A lower optimizer.lr, or clip_grad_norm=1, may help."
            )
        return self.experiment.explain(error) or error

    def _end(self, run: Run, status: Status, error: str | None = None) -> dict[str, Any]:
        summary = run.tracker.summary(status, run.step, run.best.summary())
        if error is not None:
            summary["error"] = error
            self.console.record(f"Failed: {error}")
        try:
            run.tracker.finish(summary)
            if self.ranks.is_first:
                write_page(Comparison(self.folder.path))
        except OSError:
            if error is None:  # else the first error says more, such as that the disk is full
                raise
        return summary

    def _result(self, summary: dict[str, Any]) -> str:
        lines = [f" {scores_text(summary['last'])}".rstrip()]
        if (best := summary["best"]) and best["step"] != summary["step"]:
            lines.append(
                f"Best: {best['metric']} {best[best['metric']]:.4f}, at step {best['step']}"
            )
        return "\n".join([*lines, f"The run is in {self.folder}"])


def objective_of(summary: dict[str, Any]) -> float | None:
    """The best value of the chosen metric or, with no validation, the last training loss."""
    best = summary.get("best")
    return best[best["metric"]] if best else summary.get("last", {}).get("train/loss")
