"""What a Hydra app can count on while it runs: `HydraConfig.get()` and `hydra.callbacks`.

A job runs after Hydra has composed it, and often in another process, so it carries Hydra's node.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus, configure_log
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from evenstep.config.trees import Config, KeyPath, dotted, map_texts


def snapshot(node: Any) -> Config:
    """Hydra's node as plain values, resolved as far as it can be."""

    def resolve(text: str, path: KeyPath) -> Any:
        if "${" in text and path != ("sweep", "subdir"):
            with suppress(OmegaConfBaseException):
                if isinstance(value := OmegaConf.select(node, dotted(path)), str | int | float):
                    return value
        return text

    plain = cast(Config, OmegaConf.to_container(node, enum_to_str=True))
    return map_texts({k: v for k, v in plain.items() if "help" not in k}, resolve)


def whole_config(config: Config, hydra: Config, folder: str) -> DictConfig:
    """The job's config with its `hydra` node, as Hydra hands it to callbacks."""
    node = OmegaConf.structured(HydraConf)
    with open_dict(node):
        node.merge_with(hydra)
    node.runtime.output_dir = node.run.dir = escaped(folder)
    whole = OmegaConf.create(escaped(config))
    whole.hydra = node
    return whole


def escaped(tree: Any) -> Any:
    """So that OmegaConf takes text which is resolved already as it is."""
    return map_texts(tree, lambda text, _: text.replace("${", r"\${"))


def as_typed(overrides: Any) -> list[str]:
    """Reading them one by one would resolve any interpolation in them."""
    return cast(list[str], OmegaConf.to_container(overrides))


@contextmanager
def as_current(make_config: Callable[[], DictConfig]) -> Iterator[None]:
    """Makes `HydraConfig.get()` answer."""
    before = HydraConfig.instance().cfg
    HydraConfig.instance().cfg = cast(Any, _OnDemand(make_config))
    try:
        yield
    finally:
        HydraConfig.instance().cfg = before


@dataclass
class _OnDemand:
    """Making the config takes a tenth of a second for each job, and few ever ask for it."""

    make_config: Callable[[], DictConfig]

    @cached_property
    def hydra(self) -> Any:
        return self.make_config().hydra


def configure_logging(hydra: Config) -> bool:
    """Applies a `hydra/job_logging` that the user chose. False if there is none."""
    if not (hydra.get("job_logging") or {}).get("handlers"):
        return False
    configure_log(DictConfig(hydra["job_logging"]), hydra["verbose"])
    return True


class Callbacks:
    """Those of `hydra.callbacks`. As in Hydra, one that raises gives a warning."""

    def __init__(self, whole: DictConfig) -> None:
        self.config = whole
        self._each = [instantiate(node) for node in whole.hydra.callbacks.values()]

    def start(self, kind: str, **arguments: Any) -> None:
        """`kind` is `run`, `multirun` or `job`."""
        self._call(self._each, f"on_{kind}_start", arguments)

    def end(self, kind: str, **arguments: Any) -> None:
        self._call(self._each[::-1], f"on_{kind}_end", arguments)

    def job_return(self, value: float | None, error: str | None) -> JobReturn:
        result = JobReturn(as_typed(self.config.hydra.overrides.task), self.config, self.config)
        result.working_dir = self.config.hydra.runtime.output_dir
        result.status = JobStatus.COMPLETED if error is None else JobStatus.FAILED
        result.return_value = value if error is None else RuntimeError(error)
        return result

    def _call(self, callbacks: list[Any], name: str, arguments: Config) -> None:
        if "job" not in name:
            arguments["config_name"] = self.config.hydra.job.config_name
        for callback in callbacks:
            try:
                getattr(callback, name)(config=self.config, **arguments)
            except Exception as error:
                warnings.warn(f"{type(callback).__name__}.{name} raised {error!r}", stacklevel=2)
