"""The `conf/` folder and its groups. Imports nothing slow, so that `--help` returns at once."""

from pathlib import Path

import evenstep


def conf_folder() -> Path:
    """In a clone its own, so that edits count at once; otherwise the installed copy."""
    package = Path(evenstep.__file__).resolve().parent
    clone = package.parents[1]
    is_clone = package.parent.name == "src" and (clone / "conf" / "config.yaml").is_file()
    return clone / "conf" if is_clone else package / "conf"


def groups(folders: list[Path]) -> dict[str, dict[str, Path]]:
    """Each group's choices. Of two with one name, that in the earlier folder counts."""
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
