"""A command line's overrides and Hydra flags."""

import argparse
import re
import secrets
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, IntervalSweep, Override, RangeSweep
from hydra.errors import HydraException

from evenstep.config.groups import conf_folder
from evenstep.errors import UserError
from evenstep.stores.url import refuse_keys_in

_FOLDER_KEYS = ("hydra.run.dir", "hydra.sweep.dir")
_LR_SCALE = "param_groups.lr_scale."
_PATH_OVERRIDE = re.compile(
    r"([+]*[\w.]*(?:\.|_)(?:root|dir|file|run|path|remote))=(.+)", re.DOTALL
)


def _new_folder() -> str:
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}"


@dataclass(frozen=True)
class Request:
    overrides: list[str]
    multirun: bool = False
    folders: list[Path] = field(default_factory=lambda: [conf_folder()])  # the first one wins
    config_name: str = "config"
    printing: list[str] = field(default_factory=list)  # flags that make Hydra print, and not run
    new_folder: str = field(default_factory=_new_folder)
    trusts: bool = False  # --trust
    varied: list[str] = field(default_factory=list)  # the keys that a sweep varies
    # From the saved run that the overrides apply to, if there is one.
    workdir: str | None = None
    references: list[str] = field(default_factory=list)
    saved_config: dict[str, Any] = field(default_factory=dict)  # unless they make a new run

    @property
    def run_dir(self) -> Path | None:
        """The `hydra.run.dir` that was typed."""
        values = [parse(each).value() for each in self.overrides if key_of(each) == "hydra.run.dir"]
        return Path(str(values[-1])).expanduser().absolute() if values else None

    def plus(self, *overrides: str) -> "Request":
        return replace(self, overrides=[*self.overrides, *overrides])

    def without(self, *keys: str) -> "Request":
        """Drops the overrides of these keys, and of those under them."""
        under = tuple(f"{key}." for key in keys)
        kept = [each for each in self.overrides if not f"{key_of(each)}.".startswith(under)]
        return replace(self, overrides=kept)


def read_request(arguments: list[str]) -> Request:
    parser = argparse.ArgumentParser("evenstep", usage=argparse.SUPPRESS, add_help=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--run", "-r", action="store_true")
    parser.add_argument("--config-path", "-cp")
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--config-name", "-cn", default="config")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--package", "-p")
    parser.add_argument("--info", "-i", nargs="?", const="all")
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--hydra-help", action="store_true")
    parser.add_argument("--trust", action="store_true")
    flags = parser.parse_intermixed_args(arguments)

    folders = [Path(each).expanduser() for each in (flags.config_path, flags.config_dir) if each]
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"the config folder {folder} does not exist. Check --config-dir.")
    printing = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name in ("cfg", "package", "info", "resolve", "hydra_help")
        if (value := getattr(flags, name))
    ]
    for each in flags.overrides:
        refuse_keys_in(key_of(each), each.partition("=")[2].strip("'\""))
    overrides = [_with_path_quoted(each, flags.multirun) for each in flags.overrides]
    _check(overrides)
    varied = [key_of(each) for each in overrides if parse(each).is_sweep_override()]
    return Request(
        overrides,
        flags.multirun or "hydra.mode=MULTIRUN" in overrides,
        [*(folder.absolute() for folder in folders), conf_folder()],
        flags.config_name,
        printing,
        trusts=flags.trust,
        varied=varied,
    )


def _check(overrides: list[str]) -> None:
    keys = list(map(key_of, overrides))
    for key, override in zip(keys, overrides, strict=True):
        if key in _FOLDER_KEYS and "://" in override:
            refuse_url(key, override.partition("=")[2])
        if override.startswith("~") and key.rpartition(".")[2].isdigit() and "lr_scale" not in key:
            raise UserError(
                f"{override} would delete from a list, which Hydra cannot.\n"
                f"Give the whole list: '{key.rpartition('.')[0]}=[...]'"
            )
        inner = next((each for each in keys if each.startswith(f"{key}.")), None)
        if key.startswith(_LR_SCALE) and inner:
            names = [each.removeprefix(_LR_SCALE) for each in (key, inner)]
            raise UserError(
                f"Hydra would replace {key} with {inner}, and keep only one.\nWrite them as one "
                f"dict: '+param_groups.lr_scale={{{names[0]}:A,{names[1]}:B}}'"
            )


def refuse_url(key: str, value: str) -> NoReturn:
    raise UserError(
        f"{key}={value} is a URL, but a run needs a folder on a local or shared disk.\n"
        "Name one, and mirror it to the store with checkpoint.remote=URL."
    )


def parse(override: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([override])[0]
    except RecursionError:
        raise UserError(f"{key_of(override)} is nested too deeply for Hydra. Flatten it.") from None
    except HydraException as error:
        key, equals, value = override.partition("=")
        if not equals:
            raise UserError(f"{override} is not an override. Write it as KEY=VALUE.") from error
        cause, safe = str(error).partition("\n")[0], re.sub(r'([$`"])', r"\\\1", value)
        if value.startswith("["):
            raise UserError(
                f"Hydra cannot read {override} ({cause}).\nIn a list, quote each text that has "
                f"spaces or signs, as in \"{key}=['Mass (g)',age]\". If the whole value is one "
                f"text: \"{key}='{safe}'\""
            ) from error
        raise UserError(
            f"Hydra cannot read {override} ({cause}).\n"
            f"If the value is text, quote it for the shell and for Hydra: \"{key}='{safe}'\""
        ) from error


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quoted(text: object) -> str:
    """Quotes text as the value of an override, so that Hydra takes it literally."""
    literal = re.sub(r"(\\*)\$\{", r"\1\1\\${", str(text))
    return "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + (m[2] and "\\'"), literal) + "'"


def _with_path_quoted(override: str, multirun: bool) -> str:
    """Paths may hold characters that Hydra's grammar reserves or refuses."""
    match = _PATH_OVERRIDE.fullmatch(override)
    if match is None or match[2][0] in "'\"[{" or "${" in match[2] or match[2] == "null":
        return override
    key, path = match.groups()
    if _is_number_or_switch(key.lstrip("+"), path):  # as for `drop_path` and `dry_run`
        return override
    is_list = multirun and "," in path and not key.startswith("hydra.") and not Path(path).exists()
    return f"{key}={','.join(map(quoted, path.split(',') if is_list else [path]))}"


def _is_number_or_switch(key: str, text: str) -> bool:
    if key.startswith("hydra.") or key in ("dataset.root", "dataset.file", "parent.run"):
        return False
    try:
        override = parse(f"{key}={text}")
    except UserError:
        return False
    if isinstance(value := override.value(), RangeSweep | IntervalSweep):
        return True
    is_folder = key.endswith((".root", ".dir", ".file"))  # which may well be called 2024
    kinds = (bool, float) if is_folder else (bool, float, int, type(None))
    return all(
        isinstance(v, kinds) for v in (value.list if isinstance(value, ChoiceSweep) else [value])
    )
