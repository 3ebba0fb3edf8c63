"""A run's saved config: composing on top of it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from evenstep.config import identity
from evenstep.config.compose import compose_dry
from evenstep.config.fetch import fetch_run
from evenstep.config.groups import conf_folder, groups
from evenstep.config.hydra_runtime import escaped
from evenstep.config.job import Job, differences_from
from evenstep.config.request import Request, key_of, quoted
from evenstep.config.trees import Config, flatten
from evenstep.config.trust import is_own, note_as_own, vetted
from evenstep.errors import UserError
from evenstep.migrate import read_run
from evenstep.names import is_under
from evenstep.reports.columns import DATA, Values
from evenstep.stores.url import is_url
from evenstep.tracking.run_folder import RunFolder
from evenstep.tracking.saved_code import digests_of

_PREPARE_TEXT = ("tokenizer", "max_length", "context", "packing", "too_long")


@dataclass(frozen=True)
class SavedRun:
    folder: RunFolder
    config: Config
    metadata: dict[str, Any]  # run.json
    url: str | None = None  # of the mirror that the folder is a copy of

    @classmethod
    def open(
        cls, path: str | Path, only_config: bool = False, copy_to: Path | None = None
    ) -> "SavedRun":
        """The other two arguments are for a mirror's URL."""
        if is_url(path):
            return replace(cls.open(fetch_run(str(path), only_config, copy_to)), url=str(path))
        folder = RunFolder(Path(path).expanduser().absolute())
        if not folder.holds_a_run():
            inside = next(folder.path.glob("*/run.json"), None)
            advice = f"Name one of its runs, such as {inside.parent}." if inside else ""
            raise UserError(
                f"{path} is not a run's folder: it lacks config.yaml or run.json. {advice}"
            )
        return cls(folder, *read_run(folder))

    def as_base_of(self, request: Request) -> Request:
        """The request on top of the saved config. `conf/` counts only for groups it names."""
        if request.trusts:
            note_as_own(self.folder)
        elif not is_own(self.folder):
            name = self.url or str(self.folder)
            config, metadata = vetted(
                self.folder, name, self.config, self.metadata, request.folders
            )
            return replace(self, config=config, metadata=metadata)._as_base_of(request)
        return self._as_base_of(request)

    def _as_base_of(self, request: Request) -> Request:
        chosen = {key_of(each) for each in request.overrides} & groups(request.folders).keys()
        if "experiment" in chosen:
            raise UserError(
                "experiment= cannot go on top of a saved config.\nTo start it from this run, use: "
                f"evenstep train experiment=... parent.run={self.folder.path}"
            )
        base = cast(Config, OmegaConf.to_container(OmegaConf.load(conf_folder() / "config.yaml")))
        linked = identity.with_added_keys(escaped(self.config), base)
        linked = identity.with_added_keys(linked, _shipped_choices(self.config))
        for key, link in self.metadata["links"].items():
            _relink(linked, key.split("."), link)
        # A key of the user's own that `conf/` has gained matters only to a newly chosen group.
        gained = [key for key in base if key not in (*linked, "defaults", "hydra")]
        config = {key: value for key, value in base.items() if chosen or key not in gained}
        config |= {key: value for key, value in linked.items() if key not in chosen}
        config["defaults"] = [_unchosen(each, chosen) for each in base["defaults"]]
        if "dataset" in chosen:
            config["defaults"] += self._kept_with_other_data(request, "augment" in chosen)
            config["defaults"].sort(key=lambda each: "override " in str(each))  # Hydra's rule
        ConfigStore.instance().store("saved_run", config)
        workdir, references = self.metadata["workdir"], self.metadata["references"] + gained
        return replace(request, config_name="saved_run", workdir=workdir, references=references)

    def _kept_with_other_data(self, request: Request, has_new_augment: bool) -> list[Any]:
        """Defaults that prepare other data as the weights' own was, whatever its file says."""
        choices = groups(request.folders)["dataset"]
        named = (each.partition("=")[2] for each in request.overrides if key_of(each) == "dataset")
        files = [choices[name] for each in named for name in each.split(",") if name in choices]
        shared = [k for k in _PREPARE_TEXT if all(k in OmegaConf.load(path) for path in files)]
        own = escaped(self.config["dataset"])
        kept = {key: own[key] for key in ("mean", "std", *shared) if key in own}
        store = ConfigStore.instance()
        store.store("saved_preparation", {"dataset": kept}, package="_global_")
        store.store("as_saved", {}, group="augment")
        return [
            "saved_preparation",
            *([] if has_new_augment else [{"override augment": "as_saved"}]),
        ]

    def same_run(self, request: Request) -> list[Job]:
        """The job in its own folder, with the facts that it found in its data."""
        if request.multirun:
            raise UserError("--multirun makes new runs. To start them from this one, use `fork`.")
        own = {"facts": self.metadata["facts"], "name": self.metadata["name"]}
        own |= {"commits": dict(self.metadata["commits"])}
        own |= {"folder": str(self.folder.path), "overrides": self.metadata["overrides"]}
        return [
            replace(job, **own, sweep=self.metadata["sweep"])
            for job in compose_dry(replace(self.as_base_of(request), saved_config=self.config))
        ]

    def to_resume(self, request: Request) -> list[Job]:
        """A mirror's run goes on in `hydra.run.dir`, or in a new folder."""
        if self.url is None:
            return [replace(job, may_extend=True) for job in self.same_run(request)]
        folder = request.run_dir or Path("runs", request.new_folder).absolute()
        mirrored = request.plus(f"checkpoint.remote={quoted(self.url)}")
        return [
            replace(job, may_extend=True, folder=str(folder)) for job in self.same_run(mirrored)
        ]

    def differences(self, job: Job) -> identity.Differences:
        return differences_from(self.config, self.metadata, job)


def saved_values(folder: RunFolder, pools_code: bool = False) -> Values:
    config, metadata = read_run(folder)
    links = metadata["links"]
    flat = flatten(config)
    flat["forked"] = flat.get("parent.run") is not None
    flat["lengthened at"] = ", ".join(map(str, metadata.get("lengthened", ()))) or None
    defining = (*identity.defining_values(config, links), "forked", "lengthened at")
    others = tuple(key for key in flat if not is_under(key, ("search", "accept", *links)))
    flat[DATA] = metadata.get("data")
    code = {} if pools_code else digests_of(metadata)
    return Values(flat, defining, others, identity.neutral_value, code)


def _shipped_choices(saved: Config) -> Config:
    """For each group that has gained keys, the file of `conf/` with the saved `_target_`."""

    def target(node: Any) -> str:
        split = node.get("train")  # a dataset has one for each split
        return (split if isinstance(split, dict) else node).get("_target_", "")

    found, gained = {}, {key.partition(".")[0] for key in identity.NEUTRAL}
    for group, choices in groups([conf_folder()]).items():
        if group in gained and isinstance(saved.get(group), dict) and target(saved[group]):
            for path in choices.values():
                with suppress(yaml.YAMLError):
                    node = yaml.safe_load(path.read_bytes())
                    if isinstance(node, dict) and target(node) == target(saved[group]):
                        found[group] = node
    return found


def _relink(tree: Any, path: list[str], link: str) -> None:
    key = int(path[0]) if isinstance(tree, list) else path[0]
    if isinstance(tree, list) or (isinstance(tree, dict) and key in tree):
        if path[1:]:
            _relink(tree[key], path[1:], link)  # type: ignore[index]
        else:
            tree[key] = link  # type: ignore[index]


def _unchosen(default: Any, chosen: set[str]) -> Any:
    if not isinstance(default, dict):
        return default
    group = next(iter(default))
    return default if group in chosen or "hydra/" in group else {group: None}
