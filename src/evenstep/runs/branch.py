"""A sweep's job that starts where another has trained the steps that they have in common."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evenstep.checkpoints.files import Checkpoints, read_checkpoint
from evenstep.checkpoints.state import Checkpoint
from evenstep.config.experiment import Experiment
from evenstep.errors import UserError
from evenstep.runs.common_steps import common_steps
from evenstep.sources.contents import Contents
from evenstep.storage import link
from evenstep.tracking.losses import Losses
from evenstep.tracking.media import find_media
from evenstep.tracking.provenance import describe_attempt, lasting_attempts
from evenstep.tracking.run_folder import RunFolder
from evenstep.tracking.saved_code import changed_since
from evenstep.training.branch_points import SHARED, SHARED_BEST, BranchPoints

_DECIDE_THE_BITS = ("world_size", "device", "threads", "torch")


@dataclass(frozen=True)
class Branch:
    source: RunFolder
    step: int

    @property
    def path(self) -> Path:
        return Checkpoints(self.source.path).numbered(SHARED)[self.step]

    def copy_history(self, folder: RunFolder) -> None:
        """The tracker then cuts off what is past the step, as at any resume."""
        for name in ("metrics", "losses"):
            shutil.copyfile(getattr(self.source, name), getattr(folder, name))
        media = [path for _, _, step, path in find_media(self.source.media) if step <= self.step]
        for path in filter(Path.exists, [self.source.picture, *media]):
            copy = folder.path / path.relative_to(self.source.path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            link(path, copy)

    def copy_checkpoints(self, own: Checkpoints) -> None:
        """The oldest first. After a kill, the job resumes from the newest that it has."""
        theirs = Checkpoints(self.source.path)
        names = {path: path.name for step, path in theirs.kept().items() if step <= self.step}
        if best := theirs.numbered(SHARED_BEST).get(self.step):
            names[best] = own.best.name
        for path in sorted(names, key=lambda path: read_checkpoint(path, False)["step"]):
            own.adopt(path, names[path])


class Sharing:
    """A job's part in its family. Every rank makes one."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment, job = experiment, experiment.factory.job
        self.common, self.notes = common_steps(experiment)
        self.digests = {member["folder"]: member["digest"] for member in job.family}
        folders = list(self.digests)
        at = folders.index(job.folder)
        self.earlier, self.later = folders[:at], folders[at + 1 :]

    def find_branch(
        self, data: Contents, flops_per_record: float | None
    ) -> tuple[Branch, Checkpoint] | None:
        """On rank 0: the latest checkpoint of another job that this one would have saved too."""
        branches = [
            Branch(RunFolder(Path(folder)), step)
            for folder in self.earlier
            for step in Checkpoints(Path(folder)).numbered(SHARED)
            if step <= self.common.get(folder, 0)
        ]
        for branch in sorted(branches, key=lambda branch: -branch.step):
            with suppress(UserError):  # the job can do without a damaged one
                state = read_checkpoint(branch.path)
                if not (doubt := self._doubt(branch, state, data, flops_per_record)):
                    return branch, state
                self.notes.append(f"{branch.source.path.name} {doubt}")
        return None

    def branch_points(self, resumed: Checkpoint | None, branch: Branch | None) -> BranchPoints:
        """Only rank 0 needs to say where the job starts."""
        experiment, job = self.experiment, self.experiment.factory.job
        first, may_share = 1 if branch is None else branch.step + 1, True
        if resumed is not None:
            first, may_share = resumed["step"], resumed.get("shared_as") == self.digests[job.folder]
        first, may_share = experiment.factory.ranks.broadcast([first, may_share])
        steps = {name: self.common[name] for name in self.later if name in self.common}
        return BranchPoints(
            steps={name: at for name, at in steps.items() if at >= first},
            digest=self.digests[job.folder],
            may_share=may_share,
            notes=self.notes,
            plan=experiment.watched_plan,
            owners=[experiment.model, *experiment.hooks.owners_without_state().values()],
            ranks=experiment.factory.ranks,
            folder=Path(job.folder),
        )

    def _doubt(
        self, branch: Branch, state: Checkpoint, data: Contents, flops_per_record: float | None
    ) -> str | None:
        ranks, metadata = self.experiment.factory.ranks, branch.source.read("run")
        here = describe_attempt(0, ranks.world_size, ranks.device)
        attempts: list[dict[str, Any]] = lasting_attempts(metadata, 0, branch.step)
        if state.get("shared_as") != self.digests[str(branch.source.path)]:
            return "was trained with another config"
        if (state["stream"], state["data"]) != (self.experiment.pipeline.fingerprint, data):
            return "was trained on other data"
        if changed_since(metadata):
            return "was trained with other code"
        if any(attempt[key] != here[key] for attempt in attempts for key in _DECIDE_THE_BITS):
            return "was trained with other devices, threads or torch"
        if state["tracker"]["flops"] != flops_per_record:
            return "has another estimate of FLOPs"
        if Losses.read(branch.source.losses).last_step < branch.step:
            return "has lost some of its history"
        return None
