"""Brings a project up to this release, with git's own merge in a scratch repository.

It reads the project as it is committed, so a second run finishes what a killed one began.
"""

import difflib
import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import evenstep
from evenstep.errors import UserError
from evenstep.project import base
from evenstep.project.base import Files
from evenstep.project.create import project_files
from evenstep.project.files import git, git_bytes, write_file
from evenstep.storage import is_partial

PATCH = "engine-edits.patch"
_ENGINE = "src/evenstep/"  # of which a project of 0.2.0 has a copy
_PIN = re.compile(rb'"evenstep @ ([^"]+)"')
_SCRATCH = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "PATH": os.defpath}
_SETTINGS = ("user.name=evenstep", "user.email=", "merge.directoryRenames=false")


@dataclass(frozen=True)
class Upgrade:
    since: str  # the version that the project had
    changed: int
    conflicts: list[str]


def upgrade_project(path: Path, drops_engine: bool) -> Upgrade:
    project = _Committed(path.expanduser().resolve())
    version, package = _origin(project)
    theirs = project_files(package)
    before = base.unpacked(project.read(base.NAME) or b"", project.path / base.NAME)
    engine = {name for name in project.tracked | before.keys() if name.startswith(_ENGINE)}
    ours = {name: project.read(name) for name in sorted({*before, *theirs, *engine})}
    present = {name: content for name, content in ours.items() if content is not None}
    before = base.with_binaries(before, present, theirs)
    patch = _engine_edits(before, present, sorted(engine), drops_engine)
    start, mine = (_with_pin_of(theirs, before, _without(s, engine)) for s in (before, present))
    merged, conflicts = _merge(start, mine, theirs)
    wanted: dict[str, bytes | None] = {name: merged.get(name) for name in present | merged}
    if patch:
        wanted[PATCH] = patch
    wanted[base.NAME] = base.packed(theirs)
    _check_nothing_is_lost(project, wanted)
    changed = [name for name, content in wanted.items() if project.read(name) != content]
    try:
        for name in filter(is_partial, project.uncommitted):
            (project.path / name).unlink()
        for name in changed:
            if (content := wanted[name]) is None:
                _remove(project.path / name)
            else:
                write_file(project.path / name, content)
    except OSError as error:
        raise UserError(
            f"{error.filename} cannot be written: {error.strerror}.\n"
            "Mend that, and run the command again."
        ) from error
    return Upgrade(version, len(changed), conflicts)


class _Committed:
    def __init__(self, path: Path) -> None:
        self.path = path
        if not (path / "pyproject.toml").is_file():
            raise _not_a_project(path)
        if not git(path, "rev-parse", "HEAD", check=False):
            raise UserError(
                f"{path} is not in git, so an upgrade could not be undone.\n"
                'Run there: git init && git add -A && git commit -m "Before the upgrade"'
            )
        self.tracked = self._names("ls-tree", "-r", "--name-only", "HEAD")
        self.uncommitted = self._names("diff", "--name-only", "--no-renames", "--relative", "HEAD")
        self.uncommitted |= self._names("ls-files", "--others", "--exclude-standard")

    def read(self, name: str) -> bytes | None:
        if name not in self.tracked:
            return None
        if name in self.uncommitted:
            return git_bytes(self.path, "show", f"HEAD:./{name}")
        return self.on_disk(name)

    def on_disk(self, name: str) -> bytes | None:
        return (self.path / name).read_bytes() if (self.path / name).is_file() else None

    def _names(self, command: str, *arguments: str) -> set[str]:
        return set(filter(None, git(self.path, command, "-z", *arguments).split("\0")))


def _not_a_project(path: Path) -> UserError:
    return UserError(
        f"{path} was not made by `evenstep new`: no pyproject.toml there has stamped_from.\n"
        "A clone of evenstep takes its fixes with `git pull`."
    )


def _origin(project: _Committed) -> tuple[str, str]:
    """The version that the project was made from, and the name of its package."""
    pyproject = (project.read("pyproject.toml") or b"").decode()
    if not (stamp := re.search(r"(?m)^stamped_from *= *[\"']([\d.]+)", pyproject)):
        raise _not_a_project(project.path)
    theirs, ours = ([*map(int, re.findall(r"\d+", v))] for v in (stamp[1], evenstep.__version__))
    if theirs > ours:
        raise UserError(f"{project.path} is of evenstep {stamp[1]}, which is newer than this one.")
    if stamp[1] == "0.1.0":
        raise UserError(
            f"{project.path} is of evenstep 0.1.0.\nUpgrade it with the `evenstep upgrade` of "
            "0.2.0 first, and commit that."
        )
    if not (
        package := re.search(r'packages *= *\[\s*(?:"src/evenstep",\s*)?"src/(\w+)"', pyproject)
    ):
        raise UserError(
            f"{project.path / 'pyproject.toml'} does not name the project's package.\n"
            'Its list of packages must start with "src/YOUR_PACKAGE".'
        )
    return stamp[1], package[1]


def _engine_edits(before: Files, ours: Files, names: list[str], drops_engine: bool) -> bytes:
    """What the user has changed in their copy of the engine, as a patch."""
    edited = [name for name in names if name in ours and ours[name] != before.get(name)]
    if edited and not drops_engine:
        raise UserError(
            "a project now depends on the engine, and holds no copy of it. Yours has edits:\n  "
            + "\n  ".join(edited)
            + f"\nNothing was changed. With --drop-engine the copy goes, and {PATCH} keeps the "
            "edits. Most can move to a task, a callback or a train_step."
        )
    lines: list[bytes] = []
    for name in edited:
        old, new = (files.get(name, b"").splitlines(keepends=True) for files in (before, ours))
        lines += difflib.diff_bytes(
            difflib.unified_diff, old, new, f"a/{name}".encode(), f"b/{name}".encode()
        )
    return b"".join(lines)


def _with_pin_of(theirs: Files, before: Files, files: Files) -> Files:
    """The pin moves before the merge, or it would conflict with every edit near it."""
    old, new = (_PIN.search(side["pyproject.toml"]) for side in (before, theirs))
    if old is None or new is None:
        return files
    return files | {"pyproject.toml": files["pyproject.toml"].replace(old[1], new[1])}


def _without(files: Files, names: set[str]) -> Files:
    return {name: content for name, content in files.items() if name not in names}


def _check_nothing_is_lost(project: _Committed, wanted: dict[str, bytes | None]) -> None:
    """A file may differ from the commit only by being upgraded already."""
    ignored = {name for name in wanted.keys() - project.tracked if (project.path / name).exists()}
    unsaved = [
        name
        for name in sorted(project.uncommitted | ignored)
        if not is_partial(name) and (name not in wanted or project.on_disk(name) != wanted[name])
    ]
    if unsaved:
        raise UserError(
            f"{len(unsaved)} file(s), such as {unsaved[0]}, have uncommitted changes, so an "
            "upgrade could not be undone.\nCommit first. An ignored file needs `git add --force`."
        )


def _merge(before: Files, ours: Files, theirs: Files) -> tuple[Files, list[str]]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)

        def in_scratch(*arguments: str, check: bool = True) -> str:
            settings = (part for each in _SETTINGS for part in ("-c", each))
            return git(folder, *settings, *arguments, check=check, env=_SCRATCH)

        in_scratch("init")
        for branch, files in {"base": before, "release": theirs, "yours": ours}.items():
            in_scratch("checkout", "-b", branch, *(["base"] if branch != "base" else []))
            in_scratch("rm", "-rq", "--ignore-unmatch", ".")
            for name, content in files.items():
                write_file(folder / name, content)
            in_scratch("add", "--all", "--force")
            in_scratch("commit", "--allow-empty", "-m", branch)
        in_scratch("merge", "--no-commit", "--no-ff", "release", check=False)
        in_scratch(
            "rev-parse", "--verify", "MERGE_HEAD"
        )  # or it failed for another cause than conflicts
        conflicts = []
        for line in in_scratch("status", "--porcelain", "--no-renames", "-z").split("\0"):
            state, name = line[:2], line[3:]
            if state == "DU":  # the user deleted it, and so it stays
                in_scratch("rm", "--force", "--", name)
            elif state == "UD":
                conflicts.append(f"{name}: you edited it, and the release has removed it")
            elif "U" in state or state == "AA":
                is_text = b"\0" not in (folder / name).read_bytes()
                advice = "see the lines marked <<<<<<<" if is_text else "yours is kept"
                conflicts.append(f"{name}: both changed it; {advice}")
        names = filter(None, in_scratch("ls-files", "-z").split("\0"))
        return {n: (folder / n).read_bytes() for n in names if (folder / n).exists()}, conflicts


def _remove(path: Path) -> None:
    """And the folders that this leaves with nothing but Python's caches."""
    path.unlink(missing_ok=True)
    for folder in filter(Path.exists, path.parents):
        if {each.name for each in folder.iterdir()} - {"__pycache__"}:
            return
        shutil.rmtree(folder)
