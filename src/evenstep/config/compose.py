"""Composes a request into jobs, with Hydra."""

import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, cast

import hydra
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from evenstep.clock.durations import wall_time
from evenstep.config.groups import check_package_headers
from evenstep.config.hydra_errors import explained
from evenstep.config.hydra_runtime import as_current, as_typed, escaped, snapshot
from evenstep.config.instantiate import target_of
from evenstep.config.job import Job
from evenstep.config.job_folders import JobFolders, job_name
from evenstep.config.request import Request, key_of, quoted, refuse_url
from evenstep.config.secrets import check_secrets, keeping_secrets
from evenstep.config.trees import Config, flatten
from evenstep.environment import environment
from evenstep.errors import UserError
from evenstep.refusals import accepting
from evenstep.secret_values import PLACEHOLDER
from evenstep.stores.url import refuse_keys_in

_LINK = re.compile(r"[^$]*(\$\{(data:)?[\w.]+\}[^$]*)+")
_REFERENCE = re.compile(r"\$\{\.*([\w.]+)[}[]")
_PATH_KEYS = (("dataset", "root"), ("parent", "run"))
# Whoever chose a launcher plugin, the command line or a file, these put Hydra's own in its place.
_BASIC_LAUNCHER = (
    "hydra.launcher=null",
    "hydra.launcher={_target_:hydra._internal.core_plugins.basic_launcher.BasicLauncher}",
)
_NO_AUGMENT = "evenstep.augment.Augment"
_NO_CALLBACKS = "hydra.callbacks='???'"  # OmegaConf's missing value


def compose(request: Request) -> list[Job]:
    """The jobs, whose folders Hydra has made. It runs none."""
    if not (request.multirun or request.printing) and (job := _compose_once(request)):
        return [job]
    jobs: dict[str, Job] = {}
    for_each_job(request, lambda job: jobs.update({job.folder: job}))
    return list(jobs.values())


def _compose_once(request: Request) -> Job | None:
    """Three times as quick as `hydra.main`. None for a run that needs something of that."""
    _prepare(request, JobFolders(request))
    with (
        explained(request),
        _searching(request) as first,
        hydra.initialize_config_dir(first, "compose", version_base="1.3"),
    ):
        whole = hydra.compose(request.config_name, request.overrides, return_hydra_config=True)
        node = whole.hydra
        if (
            node.mode == RunMode.MULTIRUN
            or node.output_subdir
            or node.job.chdir
            or node.job.env_set
        ):
            return None
        node.mode = RunMode.RUN
        folder = Path(os.path.abspath(str(node.run.dir)))  # noqa: PTH100 (as Hydra does)
        node.runtime.output_dir = escaped(str(folder))
        folder.mkdir(parents=True, exist_ok=True)
        with as_current(lambda: whole):
            job = _job(
                OmegaConf.masked_copy(whole, [k for k in map(str, whole) if k != "hydra"]), request
            )
    job.hydra["callbacks"] = OmegaConf.to_container(node.callbacks)
    return job


class _MoreFolders(SearchPathPlugin):
    folders: ClassVar[list[Path]] = []

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in self.folders:
            search_path.append("evenstep", f"file://{folder}")


@contextmanager
def _searching(request: Request) -> Iterator[str]:
    """Gives Hydra's main folder, in which it looks first. Inside, it finds the others after it."""
    Plugins.instance().register(_MoreFolders)
    _MoreFolders.folders = request.folders[1:]
    try:
        yield str(request.folders[0])
    finally:
        _MoreFolders.folders = []


def _prepare(request: Request, folders: JobFolders) -> None:
    register = OmegaConf.register_new_resolver
    register("data", lambda name: f"${{data:{name}}}", replace=True)
    register("pretrained", _pretrained, replace=True)
    register("new_folder", lambda: request.new_folder, replace=True)
    register("job_folder", lambda *, _root_: folders.name(_root_), replace=True)
    choices = dict(override.partition("=")[::2] for override in request.overrides)
    check_package_headers(request.folders, choices)


def for_each_job(request: Request, take: Callable[[Job], Any]) -> None:
    """Hands over each job as soon as it is composed."""
    errors: list[Exception] = []  # raised from here, as Hydra would print a line of its own first
    basic = request.plus(*_BASIC_LAUNCHER) if request.multirun else request
    run_with_hydra(basic, take, errors.append)
    if errors:
        with explained(request):
            raise errors[0]


def compose_dry(request: Request) -> list[Job]:
    """For the commands that leave no folder behind."""
    with tempfile.TemporaryDirectory() as scratch:
        return compose(
            request.plus(*(f"hydra.{k}.dir={quoted(scratch)}" for k in ("run", "sweep")))
        )


def run_with_hydra(
    request: Request, run: Callable[[Job], Any], on_error: Callable[[Exception], None] | None = None
) -> None:
    """Has Hydra's sweeper and launcher, which may be plugins, call `run` on each job."""
    folders = JobFolders(request)

    def task(config: DictConfig) -> Any:
        try:
            job = _job(config, request)
        except Exception as error:
            if on_error is None:
                raise
            return on_error(error)
        job.hydra["callbacks"] = _callbacks(request)
        if earlier := folders.earlier_run_of(job):
            job.remove_folder_if_empty()
            job = job.moved_to(earlier)
        return run(job)

    _prepare(request, folders)
    arguments = list(request.overrides)
    if not request.printing:  # or Hydra's callbacks would run around the composing
        arguments.append(_NO_CALLBACKS)
    arguments += request.printing + (["--multirun"] if request.multirun else [])
    argv, sys.argv = sys.argv, [sys.argv[0], *arguments]
    try:
        with (
            explained(request),
            _searching(request) as first,
            environment({"HYDRA_FULL_ERROR": "1"}),
        ):
            hydra.main(first, request.config_name, version_base="1.3")(task)()
    finally:
        sys.argv = argv


def _pretrained(name: str, default: Any, *, _root_: DictConfig) -> Any:
    """The default at once, unless there are pretrained weights and images to prepare for them."""
    has_weights = any(OmegaConf.select(_root_, f"model.{key}") for key in ("pretrained", "weights"))
    if not has_weights or OmegaConf.select(_root_, "augment._target_") == _NO_AUGMENT:
        return default
    plain = OmegaConf.to_container(default) if OmegaConf.is_config(default) else default
    return f"${{pretrained:{name},{json.dumps(plain)}}}"


def _callbacks(request: Request) -> Config:
    """Takes a second composition, since the first has them turned off."""
    used = HydraConfig.get().overrides
    overrides = [
        each for each in as_typed(used.task) + as_typed(used.hydra) if each != _NO_CALLBACKS
    ]
    whole = hydra.compose(request.config_name, overrides, return_hydra_config=True)
    return cast(Config, OmegaConf.to_container(whole.hydra.callbacks))


def _job(composed: DictConfig, request: Request) -> Job:
    node = HydraConfig.get()
    started_in, is_sweep = Path(node.runtime.cwd), node.mode == RunMode.MULTIRUN
    folder, overrides = Path(node.runtime.output_dir), as_typed(node.overrides.task)
    check_package_headers(request.folders, node.runtime.choices)
    if "://" in (wanted := node.sweep.dir if is_sweep else node.run.dir):
        with suppress(OSError):
            os.removedirs(folder)  # Hydra has made it already
        refuse_url(f"hydra.{'sweep' if is_sweep else 'run'}.dir", wanted)
    _register_users_resolvers(composed, request.workdir or str(started_in))
    typed = set(map(key_of, overrides))
    if "best.metric" in typed and "best.mode" not in typed:
        composed.best.mode = None  # a file's direction is that of the file's metric
    with keeping_secrets(_as_written(composed)):
        for group, key in _PATH_KEYS:
            path = OmegaConf.select(composed, f"{group}.{key}")
            if isinstance(path, str) and "://" not in path and not PLACEHOLDER.match(path):
                composed[group][key] = escaped(str(started_in / Path(path).expanduser()))
        config = cast(Config, OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
    written = _as_written(composed)
    for key, value in flatten(config).items():
        refuse_keys_in(key, str(value))
    try:
        with environment(accepting(config.get("accept"))):
            check_secrets(config, written, request.saved_config)
    except UserError:
        with suppress(OSError):
            folder.rmdir()
        raise
    if is_sweep and isinstance(remote := OmegaConf.select(composed, "checkpoint.remote"), str):
        config["checkpoint"]["remote"] = f"{remote.rstrip('/')}/{folder.name}"
        del written["checkpoint.remote"]  # or a resume would follow the link again
    hydra_node = snapshot(node)
    hydra_node["runtime"]["cwd"] = request.workdir or str(started_in)
    limit = wall_time("launch.time_limit", OmegaConf.select(composed, "launch.time_limit"))
    return Job(
        config,
        links={key: text for key, text in written.items() if _LINK.fullmatch(text)},
        references=sorted({*_REFERENCE.findall(" ".join(written.values())), *request.references}),
        folder=str(folder),
        name=job_name(overrides, request) or folder.name,
        overrides=overrides,
        workdir=request.workdir or str(Path.cwd()),
        sweep=str(started_in / node.sweep.dir) if is_sweep else None,
        env=dict(node.job.env_set),
        deadline=None if limit is None else time.time() + limit,
        hydra=hydra_node,
    )


def _as_written(composed: DictConfig) -> dict[str, str]:
    plain = cast(Config, OmegaConf.to_container(composed))
    return {key: str(value) for key, value in flatten(plain).items()}


def _register_users_resolvers(composed: DictConfig, workdir: str) -> None:
    path = list(sys.path)
    sys.path.append(workdir)
    try:
        for name, target in (composed.get("resolvers") or {}).items():
            function = target_of({"_target_": target}, f"resolvers.{name}")
            OmegaConf.register_new_resolver(name, function, replace=True)
    finally:
        sys.path[:] = path
