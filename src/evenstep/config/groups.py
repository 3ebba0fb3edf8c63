"""The `conf/` folder and its groups. Imports nothing slow, so that `--help` returns at once."""

from pathlib import Path

import evenstep


def conf_folder() -> Path:
    """A clone's own `conf/`, so that edits count at once, or else the installed copy."""
    package = Path(evenstep.__file__).resolve().parent
    clone = package.parents[1]
    is_clone = package.parent.name == "src" and (clone / "conf" / "config.yaml").is_file()
    return clone / "conf" if is_clone else package / "conf"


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
