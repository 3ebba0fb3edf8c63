"""Brings a project up to this release, with git's own merge in a scratch repository."""

import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import evenstep
from evenstep.errors import UserError
from evenstep.project import base
from evenstep.project.base import Files
from evenstep.project.create import lab_package, project_files, template_root, write_file

_SCRATCH = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "PATH": os.defpath}
_SETTINGS = ("user.name=evenstep", "user.email=", "merge.directoryRenames=false")


@dataclass(frozen=True)
class Upgrade:
    since: str  # the version that the project had
    changed: int
    conflicts: list[str]


def upgrade_project(path: Path) -> Upgrade:
    project = path.expanduser().resolve()
    version, package = _origin(project)
    theirs = project_files(package)
    before = base.read_base(project, version, package)
    names = [name for name in before | theirs if (project / name).is_file()]
    _check_git_holds_everything(project, names)
    ours = {name: (project / name).read_bytes() for name in names}
    merged, conflicts = _merge(base.with_binaries(before, ours, theirs), ours, theirs)
    changed = [name for name in ours | merged if ours.get(name) != merged.get(name)]
    try:
        for name in changed:
            if name in merged:
                write_file(project / name, merged[name])
            else:
                _remove(project / name)
        write_file(project / base.NAME, base.packed(theirs))
    except OSError as error:
        raise UserError(
            f"{error.filename} cannot be written: {error.strerror}.\n"
            "To undo what was written: git stash --include-untracked"
        ) from error
    return Upgrade(version, len(changed), conflicts)


def _origin(project: Path) -> tuple[str, str]:
    """The version that the project was made from, and the name of its package."""

    def stamp(folder: Path) -> str | None:
        path = folder / "pyproject.toml"
        text = path.read_text(encoding="utf-8") if path.is_file() else ""
        return next(iter(re.findall(r"(?m)^stamped_from *= *[\"']([\d.]+)", text)), None)

    if stamp(template_root()) is not None:
        raise UserError(
            "this evenstep is a project's own copy, so it has nothing new to give.\n"
            "Run `evenstep upgrade PATH` from a clone or an install of the newer release."
        )
    if (version := stamp(project)) is None:
        raise UserError(
            f"{project} was not made by `evenstep new`: no pyproject.toml there has stamped_from."
            "\nA clone of evenstep takes its fixes with `git pull`."
        )
    theirs, ours = ([*map(int, re.findall(r"\d+", v))] for v in (version, evenstep.__version__))
    if theirs > ours:
        raise UserError(f"{project} is of evenstep {version}, which is newer than this one.")
    return version, lab_package(project)


def _check_git_holds_everything(project: Path, names: list[str]) -> None:
    if shutil.which("git") is None:
        raise UserError("evenstep upgrade needs git. Install it.")
    status = _git(project, "status", "--porcelain", "--untracked-files=all", ".", check=False)
    if status.returncode:
        raise UserError(
            f"{project} is not in git, so an upgrade could not be undone.\n"
            'Run there: git init && git add -A && git commit -m "Before the upgrade"'
        )
    tracked = {*_git(project, "ls-files", "-z").stdout.split("\0")}
    unsaved = [line[3:] for line in status.stdout.splitlines()]
    if unsaved := unsaved or [name for name in names if name not in tracked]:
        raise UserError(
            f"{len(unsaved)} file(s), such as {unsaved[0]}, have uncommitted changes, so an "
            "upgrade could not be undone.\nCommit first. An ignored file needs `git add --force`."
        )


def _merge(before: Files, ours: Files, theirs: Files) -> tuple[Files, list[str]]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)

        def git(*arguments: str, check: bool = True) -> str:
            settings = (part for each in _SETTINGS for part in ("-c", each))
            return _git(folder, *settings, *arguments, check=check, env=_SCRATCH).stdout

        git("init")
        for branch, files in {"base": before, "release": theirs, "yours": ours}.items():
            git("checkout", "-b", branch, *(["base"] if branch != "base" else []))
            git("rm", "-rq", "--ignore-unmatch", ".")
            for name, content in files.items():
                write_file(folder / name, content)
            git("add", "--all", "--force")
            git("commit", "--allow-empty", "-m", branch)
        git("merge", "--no-commit", "--no-ff", "release", check=False)
        git("rev-parse", "--verify", "MERGE_HEAD")  # or it failed for another cause than conflicts
        conflicts = []
        for line in git("status", "--porcelain", "--no-renames", "-z").split("\0"):
            state, name = line[:2], line[3:]
            if state == "DU":  # the user deleted it, and so it stays
                git("rm", "--force", "--", name)
            elif state == "UD":
                conflicts.append(f"{name}: you edited it, and the release has removed it")
            elif "U" in state or state == "AA":
                is_text = b"\0" not in (folder / name).read_bytes()
                advice = "see the lines marked <<<<<<<" if is_text else "yours is kept"
                conflicts.append(f"{name}: both changed it; {advice}")
        names = filter(None, git("ls-files", "-z").split("\0"))
        return {n: (folder / n).read_bytes() for n in names if (folder / n).exists()}, conflicts


def _git(
    folder: Path, *arguments: str, check: bool = True, env: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    command = [str(shutil.which("git")), *arguments]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if check and done.returncode:
        raise UserError(f"git failed, and nothing was changed: {done.stderr.strip()}")
    return done


def _remove(path: Path) -> None:
    """And the folders that this leaves with nothing but Python's caches."""
    path.unlink()
    for folder in path.parents:
        if {each.name for each in folder.iterdir()} - {"__pycache__"}:
            return
        shutil.rmtree(folder)
