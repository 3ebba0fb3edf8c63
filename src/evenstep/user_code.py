"""The user's own source files: their text as it was imported, and imports from a copy of them.

A file may be edited a moment after it was imported, so an import hook keeps the text that ran.
"""

import linecache
import os
import pkgutil
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import Any

# Names a folder whose files are imported in place of today's. Child processes inherit it.
COPY = "EVENSTEP_CODE"

Sources = dict[str, bytes]  # by the path that a module's name gives, such as `lab/models.py`

_NOT_USERS = (Path(__file__).parent.resolve(), Path(sysconfig.get_path("stdlib")).resolve())
_imported: Sources = {}


def watch_imports() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)


def imported() -> Sources:
    return {path: text for path, text in _imported.items() if module_name(path) in sys.modules}


def module_name(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def source_of(path: str) -> bytes | None:
    """What importing that module would run now. It imports nothing."""
    parts, spec = module_name(path).split("."), None
    with suppress(KeyError, OSError):  # Python finds a nested folder only once its parent is in
        for count in range(1, len(parts) + 1):
            folders = None if spec is None else spec.submodule_search_locations or []
            if (spec := _Finder.find_spec(".".join(parts[:count]), folders)) is None:
                return None
        if spec is not None and isinstance(spec.loader, _Loader):
            return spec.loader.source.read_bytes()
    return None


def copy_all(folder: Path) -> None:
    """Every file of the user's that could be imported, for processes that start later."""
    loaders = list(_loaders_in("", None))
    # A folder without `__init__.py` may be data, so it counts only once it has been imported.
    parents = {module_name(path).rpartition(".")[0] for path in imported()} - {""}
    for name in parents:
        loaders += _loaders_in(f"{name}.", list(getattr(sys.modules.get(name), "__path__", ())))
    for loader in loaders:
        with suppress(PermissionError, FileNotFoundError):
            text, target = loader.source.read_bytes(), folder / loader.relative
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(text)


@cache
def is_users(path: str) -> bool:
    """Whether a file or a folder is neither installed, nor Python's, nor the engine's."""
    real = Path(path).resolve()
    if {"site-packages", "dist-packages"} & {*real.parts}:
        return False
    installed = filter(_holds_packages, (Path(each).resolve() for each in sys.path))
    return not any(map(real.is_relative_to, [*_NOT_USERS, *installed]))


@cache
def _holds_packages(folder: Path) -> bool:
    """As after `pip install --target`."""
    return any(folder.glob("*.dist-info"))


class _Loader(SourceFileLoader):
    """Runs the text of `source` as if it stood at `path`, so that files beside it are found."""

    def __init__(self, name: str, path: str, source: Path) -> None:
        super().__init__(name, path)
        self.source = source
        self.relative = name.replace(".", "/") + (
            "/__init__.py" if self.is_package(name) else ".py"
        )

    def get_code(self, _name: str) -> CodeType:
        text = self.source.read_bytes()
        code = self.source_to_code(text, self.path)
        _imported[self.relative] = text
        # For tracebacks, and for TorchScript and Triton, which compile what `inspect` reads.
        lines = decode_source(text).splitlines(keepends=True)
        linecache.cache[self.path] = len(text), None, lines, self.path
        return code


class _Finder:
    @staticmethod
    def find_spec(
        name: str, folders: Sequence[str] | None, target: Any = None
    ) -> ModuleSpec | None:
        copied = _in_copy(name)
        if copied is None and folders is not None and not any(map(is_users, folders)):
            return None
        finders = sys.meta_path[sys.meta_path.index(PathFinder) :]
        spec = next(filter(None, (each.find_spec(name, folders, target) for each in finders)), None)
        today = spec.origin if spec and type(spec.loader) is SourceFileLoader else None
        if copied is not None and copied.is_file():
            path = today if today and Path(today).name == copied.name else str(copied)
            return spec_from_file_location(name, path, loader=_Loader(name, path, copied))
        if copied is not None and spec is None:  # a folder without `__init__.py`, which is gone
            return ModuleSpec(name, None, is_package=True)
        if spec is not None and today is not None and is_users(str(Path(today).parent)):
            spec.loader = _Loader(name, today, Path(today))
        return spec


def _in_copy(name: str) -> Path | None:
    if not (folder := os.environ.get(COPY)):
        return None
    stem = Path(folder, *name.split("."))
    choices = (stem / "__init__.py", stem.with_name(f"{stem.name}.py"), stem)
    return next(filter(Path.exists, choices), None)


def _loaders_in(prefix: str, folders: list[str] | None) -> Iterator[_Loader]:
    searched: Iterable[str] = sys.path if folders is None else folders
    for module in pkgutil.iter_modules(
        [each or "." for each in searched if is_users(each)], prefix
    ):
        spec = _Finder.find_spec(module.name, folders)
        if spec is not None and isinstance(spec.loader, _Loader):
            yield spec.loader
            if module.ispkg:
                yield from _loaders_in(f"{module.name}.", spec.submodule_search_locations)
