"""Which code a run was made with."""

import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

from evenstep.storage import write_text


def record_code(folder: Path, suffix: str = "") -> dict[str, Any]:
    """Writes `code.diff` and `packages.txt`, and returns the commit for `run.json`."""
    commit = _git("rev-parse", "HEAD")
    diff = commit and _git("diff", "HEAD", "--no-color", "--no-ext-diff")
    if diff:
        write_text(folder / f"code{suffix}.diff", diff)
    # The folders' names hold both, and parsing every package's metadata would take a second.
    packages = {
        path.stem.replace("-", "==", 1)
        for package in ("torch", "hydra-core")
        for path in Path(str(metadata.distribution(package).locate_file(""))).glob("*.dist-info")
    }
    write_text(folder / f"packages{suffix}.txt", "\n".join(sorted(packages, key=str.lower)) + "\n")
    return {
        "git_commit": commit and commit.strip(),
        "git_dirty": bool(diff) if commit else None,
        "python": platform.python_version(),
    }


def _git(*arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace")
