"""Whose a mirror is, and whether a job continues from it or from its own folder."""

from collections.abc import Callable
from typing import Any

from evenstep.checkpoints.files import Checkpoints
from evenstep.config import identity
from evenstep.config.job import PRETRAINED, Job, differences_from
from evenstep.config.saved import SavedRun
from evenstep.config.settings import read_settings
from evenstep.config.trees import flatten
from evenstep.errors import UserError
from evenstep.runs.resume import ResumeState, find_resume_state, listed_differences
from evenstep.stores.url import Url
from evenstep.tracking.mirror import UNFINISHED, Mirror, mirrored_files, read_claim, read_summary
from evenstep.tracking.run_folder import RunFolder

_ELSEWHERE = "Use another checkpoint.remote."


def mirror_of(job: Job, folder: RunFolder, info: Callable[[str], None]) -> Mirror | None:
    config = read_settings(job).checkpoint
    if config.remote is None:
        return None
    return Mirror(Url.of(config.remote), folder, info, config.remote_code)


def resume_with_mirror(mirror: Mirror, job: Job) -> ResumeState:
    """First brings the folder up to the mirror, if that is ahead."""
    folder, url, notes = mirror.folder, mirror.url, []
    files, claim = mirrored_files(url), read_claim(url)
    if claim is None and files:
        raise UserError(f"{url} holds {min(files)}, and is no mirror of a run.\n{_ELSEWHERE}")
    if claim is not None:
        has_run = files.keys() >= {"config.yaml", "run.json"}
        _check_same_experiment(claim, has_run, job, url)
        if _is_behind(folder, url, claim, has_run, job):
            mirror.restore()
            notes.append(f"The run was fetched from {url}.")
    resume = find_resume_state(folder, job)
    if claim is not None:
        resume.metadata["id"] = claim["id"]
    if resume.finished is None:
        resume.notes += notes
    elif _progress(read_summary(url)) < _progress(resume.finished):
        mirror.claim(resume.metadata["id"], folder.read_config(), resume.metadata["links"])
        mirror.finish(Checkpoints(folder.path).files_to_mirror())
        mirror.info(f"The mirror {url} is up to date now.")
    return resume


def _check_same_experiment(claim: dict[str, Any], has_run: bool, job: Job, url: Url) -> None:
    if has_run:
        differences = SavedRun.open(str(url), only_config=True).differences(job)
    else:  # nothing has been sent yet, and the claim does not say what the model declared
        unknown = tuple(k for k, v in flatten(job.config).items() if PRETRAINED.match(str(v)))
        differences = identity.without(differences_from(claim["config"], claim, job), unknown)
    changed = identity.without(differences, identity.FREE_AT_RESUME)
    refused = identity.without(identity.refused_at_resume(changed, job.config), ("best",))
    # Or a fork that is only longer than its parent would pass for it.
    refused |= {key: each for key, each in differences.items() if key == "parent.run"}
    if refused:
        listed = listed_differences(refused)
        raise UserError(f"{url} is the mirror of another experiment:\n{listed}\n{_ELSEWHERE}")


def _is_behind(folder: RunFolder, url: Url, claim: dict[str, Any], has_run: bool, job: Job) -> bool:
    if (folder.path / UNFINISHED).exists():
        return True
    if not (
        folder.holds_a_run() and (folder.has_metrics() or Checkpoints(folder.path).last.exists())
    ):
        find_resume_state(folder, job)  # which refuses files that are not a run's
        return has_run
    if folder.read("run")["id"] != claim["id"]:
        raise UserError(
            f"{url} is the mirror of another run than the one in {folder}.\n{_ELSEWHERE} To "
            "continue from the mirror, use another hydra.run.dir."
        )
    return has_run and _progress(read_summary(url)) > _progress(folder.read_summary())


def _progress(summary: dict[str, Any]) -> tuple[int, bool]:
    return summary.get("step", -1), summary.get("status") == "finished"
