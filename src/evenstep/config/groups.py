"""The `conf/` folder and its groups. Imports nothing slow, so that `--help` returns at once."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import evenstep
from evenstep.errors import UserError

_HIDDEN_HEADER = re.compile(rb"^---.*\n(?:[ \t]*(?:#.*)?\r?\n)*?#\s*@package", re.MULTILINE)


def conf_folder() -> Path:
    """That of the project that is installed beside evenstep, or else evenstep's own."""
    for entry in map(Path, sys.path):
        if entry.name == "src" and _is_a_project(entry.parent):  # so that edits count at once
            return entry.parent.resolve() / "conf"
    from_a_wheel = (Path(entry, "evenstep_conf") for entry in sys.path)
    return next(filter(Path.is_dir, from_a_wheel), None) or shipped_conf_folder()


def shipped_conf_folder() -> Path:
    """A clone's own `conf/`, or else the installed copy."""
    package = Path(evenstep.__file__).resolve().parent
    clone = package.parents[1]
    is_clone = package.parent.name == "src" and (clone / "conf" / "config.yaml").is_file()
    return clone / "conf" if is_clone else package / "conf"


def template_root() -> Path:
    """The folder that holds the manual, the scripts and the rest of what is no package."""
    parent = shipped_conf_folder().parent
    return parent / "template" if (parent / "__init__.py").exists() else parent


def _is_a_project(folder: Path) -> bool:
    path = folder / "pyproject.toml"
    return path.is_file() and b"[tool.evenstep]" in path.read_bytes()


def groups(folders: list[Path]) -> dict[str, dict[str, Path]]:
    """Each group's choices. If two have the same name, the earlier folder's wins."""
    found: dict[str, dict[str, Path]] = {}
    for folder in reversed(folders):
        for path in sorted(folder.glob("*/*.yaml")):
            found.setdefault(path.parent.name, {})[path.stem] = path
    return found


def description(choice: Path) -> str:
    """The line that opens the file, which says when to pick it."""
    for line in choice.read_text(encoding="utf-8-sig", errors="replace").splitlines():
        if "@package" not in line:
            return line.lstrip("# ") if line.startswith("#") else ""
    return ""


def config_files(folder: Path, levels: int = 3) -> Iterator[Path]:
    """Only as deep as groups go, since `--config-dir` may name a folder that holds much else."""
    return (path for depth in range(levels) for path in folder.glob("*/" * depth + "*.yaml"))


def check_package_headers(folders: list[Path], choices: Mapping[str, object]) -> None:
    """Hydra stops reading a file's header at `---`, and would put its keys in the wrong place."""
    for group, choice in choices.items():
        name = f"{group.lstrip('+').partition('@')[0]}/{choice}.yaml"
        path = next((f / name for f in folders if os.path.isfile(f / name)), None)  # noqa: PTH113 (never raises)
        if path is not None and _HIDDEN_HEADER.search(path.read_bytes()):
            raise UserError(
                f"{path} has `---` above `# @package`, so Hydra does not see that line.\n"
                "Remove the `---`, or move it below."
            )
