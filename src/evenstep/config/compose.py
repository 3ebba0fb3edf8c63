"""Composes a request into jobs, with Hydra."""

import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from evenstep.clock.durations import wall_seconds
from evenstep.config.hydra_errors import explained
from evenstep.config.identity import job_digest
from evenstep.config.job import Job
from evenstep.config.request import LAUNCHER_KEYS, Request, key_of, quoted
from evenstep.config.trees import Config, dotted, leaves
from evenstep.environment import environment
from evenstep.errors import UserError

_LINK = re.compile(r"[^$]*(\$\{(data:)?[\w.]+\}[^$]*)+")
_REFERENCE = re.compile(r"\$\{\.*([\w.]+)[}[]")
_PATH_KEYS = (("dataset", "root"), ("parent", "run"))


def compose(request: Request, run: Callable[[Job], Any] | None = None) -> list[Job]:
    """The jobs, whose folders Hydra has made. A launcher plugin calls `run` on them instead."""
    jobs = []

    def task(config: DictConfig) -> Any:
        job = _job(config, request)
        plugins: Any = HydraConfig.get().launcher, HydraConfig.get().sweeper
        if run and job.sweep and not all(".Basic" in plugin._target_ for plugin in plugins):
            return run(job)
        jobs.append(job)
        return None

    _register_resolvers(request)
    # Hydra looks in its main folder first, so that is where the user's own goes.
    flags = [f"--config-dir={folder}" for folder in request.folders[1:2]] + request.printing
    flags += ["--multirun"] if request.multirun else []
    main = hydra.main(str(request.folders[0]), request.config_name, version_base="1.3")(task)
    argv, sys.argv = sys.argv, [sys.argv[0], *request.overrides, *flags]
    try:
        with explained(request), environment({"HYDRA_FULL_ERROR": "1"}):
            main()
    finally:
        sys.argv = argv
    return list({job.folder: job for job in jobs}.values())


def compose_dry(request: Request) -> list[Job]:
    """For the commands that leave no folder behind."""
    with tempfile.TemporaryDirectory() as scratch:
        elsewhere = (f"hydra.{kind}.dir={quoted(scratch)}" for kind in ("run", "sweep"))
        return compose(request.without(*LAUNCHER_KEYS).plus(*elsewhere))


def _register_resolvers(request: Request) -> None:
    def job_folder(*, _root_: DictConfig) -> str:
        written = cast(Config, OmegaConf.to_container(_root_))
        digest = job_digest(written, lambda key: OmegaConf.select(_root_, key))
        # The same job has another name in a sweep that varies other keys.
        for earlier in Path(_root_.hydra.sweep.dir).glob(f"*_{digest}"):
            return earlier.name
        name = _name(list(_root_.hydra.overrides.task), request)
        return f"{re.sub(r'[^A-Za-z0-9._]+', '-', name).strip('-.')[:80] or 'job'}_{digest}"

    OmegaConf.register_new_resolver("data", lambda name: f"${{data:{name}}}", replace=True)
    OmegaConf.register_new_resolver("new_folder", lambda: request.new_folder, replace=True)
    OmegaConf.register_new_resolver("job_folder", job_folder, replace=True)


def _name(overrides: list[str], request: Request) -> str:
    varied = [each for each in overrides if key_of(each) in request.varied]
    return " ".join(varied or overrides)


def _job(composed: DictConfig, request: Request) -> Job:
    hydra_config = HydraConfig.get()
    started_in = Path(hydra_config.runtime.cwd)
    for group, key in _PATH_KEYS:
        path = OmegaConf.select(composed, f"{group}.{key}")
        if isinstance(path, str) and "://" not in path:
            composed[group][key] = str(started_in / Path(path).expanduser()).replace("${", r"\${")
    config = cast(Config, OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
    written = {dotted(k): str(v) for k, v in leaves(OmegaConf.to_container(composed))}
    folder, overrides = Path(hydra_config.runtime.output_dir), list(hydra_config.overrides.task)
    is_sweep = hydra_config.mode == RunMode.MULTIRUN
    return Job(
        config,
        links={key: text for key, text in written.items() if _LINK.fullmatch(text)},
        references=sorted({*_REFERENCE.findall(" ".join(written.values())), *request.references}),
        folder=str(folder),
        name=_name(overrides, request) or folder.name,
        overrides=overrides,
        workdir=request.workdir or str(Path.cwd()),
        sweep=str(started_in / hydra_config.sweep.dir) if is_sweep else None,
        env=dict(hydra_config.job.env_set),
        deadline=_deadline(OmegaConf.select(composed, "launch.time_limit")),
    )


def _deadline(limit: object) -> float | None:
    if limit is None:
        return None
    if (seconds := wall_seconds("launch.time_limit", limit)) is None:
        raise UserError(
            f"launch.time_limit={limit} is not wall time. Write it as 90minutes or 4hours."
        )
    return time.time() + seconds
