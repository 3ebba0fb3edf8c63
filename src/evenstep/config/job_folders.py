"""Which folder of a sweep is a job's."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from evenstep.config import identity
from evenstep.config.job import Job, differences_from
from evenstep.config.request import Request, key_of
from evenstep.config.trees import Config
from evenstep.errors import UserError
from evenstep.migrate import read_run
from evenstep.tracking.run_folder import RunFolder


def job_name(overrides: list[str], request: Request) -> str:
    varied = [each for each in overrides if key_of(each) in request.varied]
    return " ".join(varied or overrides)


class JobFolders:
    def __init__(self, request: Request) -> None:
        self.request = request
        self._saved: dict[Path, tuple[Config, dict[str, Any]]] | None = None

    def name(self, root: DictConfig) -> str:
        """What `${job_folder:}` gives: the overrides that vary, and a digest of the config."""
        written = cast(Config, OmegaConf.to_container(root))
        varied = self._varied(written["hydra"])
        digest = identity.job_digest(written, lambda key: OmegaConf.select(root, key), varied)
        # The same job has another name in a sweep that varies other keys.
        for earlier in Path(root.hydra.sweep.dir).glob(f"*_{digest}"):
            return earlier.name
        name = job_name(written["hydra"]["overrides"]["task"], self.request)
        return f"{re.sub(r'[^A-Za-z0-9._]+', '-', name).strip('-.')[:80] or 'job'}_{digest}"

    def earlier_run_of(self, job: Job) -> Path | None:
        """A folder with another digest whose saved config is this job all the same."""
        is_ours = "job_folder:" in job.hydra["sweep"]["subdir"]
        if job.sweep is None or not is_ours or RunFolder(Path(job.folder)).holds_a_run():
            return None
        if self._saved is None:
            self._saved = {}
            for path in sorted(Path(job.sweep).glob("*/run.json")):
                with suppress(UserError):
                    folder = RunFolder(path.parent)
                    self._saved[folder.path] = read_run(folder)
        varied = self._varied(job.hydra)
        for path, (config, metadata) in self._saved.items():
            if config.get("seed") != job.config.get("seed"):  # saves most of the comparing
                continue
            if identity.is_same_job(differences_from(config, metadata, job), varied):
                return path
        return None

    def _varied(self, hydra: Config) -> tuple[str, ...]:
        return (*self.request.varied, *map(key_of, hydra["sweeper"].get("params") or ()))
