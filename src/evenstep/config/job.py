"""A job: a composed config with all else that a process needs to run it."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from evenstep.config import identity
from evenstep.config.hydra_runtime import as_current, whole_config
from evenstep.config.trees import Config, KeyPath, map_texts
from evenstep.environment import environment
from evenstep.refusals import accepting
from evenstep.sources.hub_commits import pinned
from evenstep.tracking.run_folder import Status

# A fact about the data, such as ${data:num_classes}. It stays unresolved until the data is open.
FACT = re.compile(r"\$\{data:(\w+)\}")

# What a pretrained model declares, and a default in JSON. It too waits, until the model is built.
PRETRAINED = re.compile(r"\$\{pretrained:(\w+),(.*)\}")

EXIT_STATUS = {"finished": 0, "failed": 1, "interrupted": 75, "pruned": 0}


def with_pretrained(tree: Any, declared: Callable[[], dict[str, Any]]) -> Any:
    """Replaces each `${pretrained:name,default}`."""

    def fill(text: str, _path: KeyPath) -> Any:
        found = PRETRAINED.fullmatch(text)
        return declared().get(found[1], json.loads(found[2])) if found else text

    return map_texts(tree, fill)


@dataclass(frozen=True)
class Job:
    """Holds only what JSON can, since that is how it reaches the ranks."""

    config: Config  # resolved, except for its facts
    links: dict[str, str]  # the keys that only repeat another key or a fact: their text as written
    references: list[str]  # the keys that any other key refers to
    folder: str
    name: str
    overrides: list[str]
    workdir: str
    sweep: str | None = None  # the sweep's folder
    facts: dict[str, Any] = field(default_factory=dict)  # as a saved run found them
    commits: dict[str, str] = field(default_factory=dict)  # of the Hub's repositories, so far
    env: dict[str, str] = field(default_factory=dict)
    deadline: float | None = None  # of `launch.time_limit`, as a Unix time
    may_extend: bool = False  # whether it may continue a finished run
    live: bool = True  # whether this job has the terminal to itself
    side_by_side: bool = False  # with other jobs, so that the engine prints only to `train.log`
    hydra: Config = field(default_factory=dict)  # Hydra's own node
    family: list[Config] = field(default_factory=list)  # the sweep's jobs that it may share with
    trial: int | None = None  # its number in a search that may prune it
    predict: dict[str, Any] | None = None  # the options of `evenstep predict`, which trains nothing
    replay: dict[str, Any] | None = None  # and those of `evenstep replay`

    def metadata(self) -> dict[str, Any]:
        """What `run.json` keeps of it."""
        kept = ("name", "overrides", "workdir", "sweep", "links", "references", "commits")
        return {name: getattr(self, name) for name in kept}

    def continuing(self, accept: list[str], commits: dict[str, str], table: Config | None) -> "Job":
        """With its run's waived checks so far, its pinned commits, and its table's encoding."""
        names = list(dict.fromkeys([*accept, *self.config.get("accept", ())]))
        config = self.config | {"accept": names} if names else self.config
        facts = self.facts | {"table": table} if table else self.facts
        return replace(self, config=config, commits=commits, facts=facts)

    def moved_to(self, folder: Path) -> "Job":
        """A sweep's job under another name, which its mirror has too."""
        own = self.config.get("checkpoint", {})
        if own.get("remote") is None:
            return replace(self, folder=str(folder))
        own = own | {"remote": f"{own['remote'].rpartition('/')[0]}/{folder.name}"}
        return replace(self, folder=str(folder), config=self.config | {"checkpoint": own})

    def whole_config(self) -> DictConfig:
        return whole_config(self.config, self.hydra, self.folder)

    def remove_folder_if_empty(self) -> None:
        """Hydra makes it while composing, before it is known whether the job will run there."""
        with suppress(OSError):
            Path(self.folder).rmdir()

    @contextmanager
    def in_workdir(self) -> Iterator[None]:
        """Relative paths and the user's own modules are found from where the run was started."""
        variables = self.env | accepting(self.config.get("accept"))
        with importing_from(self.workdir), environment(variables), pinned(self.commits):
            with as_current(self.whole_config):
                yield


@contextmanager
def importing_from(workdir: str) -> Iterator[None]:
    here, path = Path.cwd(), list(sys.path)
    if Path(workdir).is_dir():
        os.chdir(workdir)
    sys.path += [workdir, str(here)]
    try:
        yield
    finally:
        os.chdir(here)
        sys.path[:] = path


def differences_from(config: Config, metadata: dict[str, Any], job: Job) -> identity.Differences:
    """From a saved run's config and `run.json` to a job."""
    own = job.config
    if (declared := metadata.get("facts", {}).get("pretrained_cfg")) is not None:
        own = with_pretrained(own, lambda: declared)
    return identity.differences(config, own, metadata["links"], job.links)


@dataclass(frozen=True)
class Outcome:
    status: Status
    objective: float | None = None  # the best value of the run's chosen metric
    error: str | None = None

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.status]
