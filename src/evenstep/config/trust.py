"""Which code a saved run may call. Its config names functions, so to open it is to run them.

A run that was written here is known by a digest in the cache, and may call anything. Any other may
build only what the user has chosen already, or what cannot do more than a model does.
"""

import hashlib
import importlib.util
import json
import os
import pkgutil
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import torch

from evenstep.cache import cache_path
from evenstep.config.groups import config_files
from evenstep.config.instantiate import target_of
from evenstep.config.trees import Config, flatten
from evenstep.errors import UserError
from evenstep.samplers import Sampler
from evenstep.tracking.run_folder import RunFolder
from evenstep.user_code import is_users

FORMAT = 1
_BASES = (
    *(torch.nn.Module, torch.optim.Optimizer),
    *(torch.utils.data.Dataset, torch.utils.data.Sampler),
)
_NAMED = re.compile(r"_target_['\"]?: *['\"]?([\w.]+)")
_PLAIN_LINK = re.compile(r"\$\{(data:)?[\w.]+\}")
_SWITCHES = ("trust_remote_code", "remote_code")


def note_as_own(folder: RunFolder) -> None:
    with suppress(OSError):  # without a cache, the run is checked like any other
        for with_code in (True, False):  # as its mirror has it
            (note := _note_of(folder, with_code)).parent.mkdir(parents=True, exist_ok=True)
            note.touch()


def is_own(folder: RunFolder) -> bool:
    with suppress(OSError):
        return _note_of(folder).exists()
    return False


def _note_of(folder: RunFolder, with_code: bool = True) -> Path:
    metadata, hashed = folder.read("run"), hashlib.sha256()
    hashed.update(json.dumps([metadata.get(k) for k in ("links", "facts", "workdir")]).encode())
    code = sorted(filter(Path.is_file, folder.code.rglob("*"))) if with_code else []
    for path in [folder.config, *code]:
        name = str(path.relative_to(folder.path))
        hashed.update(hashlib.sha256(os.fsencode(name) + b"\0" + path.read_bytes()).digest())
    return cache_path(f"own-run-v{FORMAT}", hashed.hexdigest())


def vetted(
    folder: RunFolder, name: str, config: Config, metadata: dict[str, Any], conf_folders: list[Path]
) -> tuple[Config, dict[str, Any]]:
    """Another's config and `run.json`, without what could bring in code that was not checked."""
    top, here, workdir = folder.path.resolve(), str(Path.cwd()), metadata["workdir"]
    config = {key: value for key, value in config.items() if key not in ("hydra", "defaults")}
    links = {
        key: link
        for key, link in metadata["links"].items()
        if _PLAIN_LINK.fullmatch(link) and not _names_code(key) and key != "resolvers"
    }
    texts = (path.read_text("utf-8", "replace") for path in _files_of(conf_folders))
    named = {target for text in texts for target in _NAMED.findall(text)}
    values = flatten(config) | flatten({"facts": metadata["facts"]})
    path, sys.path = sys.path, [*sys.path, here]
    try:
        # The run says where it was started, so the code that lies there is not the user's choice.
        packages = {str(v).partition(".")[0] for k, v in values.items() if _names_code(k)}
        there = {p for p in packages if p.isidentifier() and PathFinder.find_spec(p, [workdir])}
        foreign = {package for package in there if importlib.util.find_spec(package) is None}
        refused = [
            f"  {key}: {value}"
            for key, value in values.items()
            if (_names_code(key) and str(value).partition(".")[0] in foreign)
            or not _is_allowed(key, value, named, top)
        ]
    finally:
        sys.path = path
    if refused:
        listed = "\n".join(repr(line)[1:-1][:200] for line in refused)
        raise UserError(
            f"{name} is from elsewhere, older or edited, and its config would call code, or read "
            f"variables, that you have not chosen:\n{listed}\nIf you trust it, add --trust, or "
            "trust=True in Python. Once is enough."
        )
    has_code = there or any(pkgutil.iter_modules([workdir]))
    if has_code or Path(workdir).resolve().is_relative_to(top):
        workdir = here
    return config, metadata | {"links": links, "workdir": workdir}


def _files_of(folders: list[Path]) -> Iterator[Path]:
    for folder in folders:
        yield from filter(Path.is_file, config_files(folder, levels=6))


def _names_code(key: str) -> bool:
    return key.endswith("_target_") or key.startswith("resolvers.")


def _is_allowed(key: str, value: Any, named: set[str], run: Path) -> bool:
    if "${" in str(value) or (value and key.endswith(_SWITCHES)):
        return False
    if not _names_code(key):
        return True
    if (name := str(value)) in named and key.endswith("_target_"):
        return True
    if not _may_import(name, run):
        return False
    try:
        target = target_of({"_target_": name}, key)
    except UserError:  # so it cannot be called either, and a command that needs it says why
        return True
    if isinstance(target, type) and (issubclass(target, _BASES) or Sampler in target.__mro__):
        return True
    file = getattr(sys.modules.get(getattr(target, "__module__", "")), "__file__", None)
    return file is not None and is_users(file) and not Path(file).resolve().is_relative_to(run)


def _may_import(name: str, run: Path) -> bool:
    """Importing runs code too, so each package is looked at before the next one is found."""
    parts = name.split(".")
    if not all(each.isidentifier() and not each.startswith("__") for each in parts):
        return False
    if parts[0] in sys.stdlib_module_names:
        return False
    for count in range(1, len(parts) + 1):
        try:
            spec = importlib.util.find_spec(".".join(parts[:count]))
        except Exception:  # the rest are attributes, or the import fails again when it is needed
            break
        if spec is None:
            break
        places = [
            *([spec.origin] if spec.has_location else []),
            *(spec.submodule_search_locations or ()),
        ]
        if any(Path(str(place)).resolve().is_relative_to(run) for place in places):
            return False
    return True
