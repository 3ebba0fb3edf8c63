"""`code/`: the user's source files that a run imported, and what tells two versions apart.

In `run.json`, an attempt's `code` has the number of the `attempt` whose copy it shares, and the
`digests` of its files. The first copy is `code/`, and a later one `code/attempt-N/`.
"""

import ast
import hashlib
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from evenstep.storage import replacing
from evenstep.tracking.provenance import Attempt, lasting_attempts
from evenstep.tracking.run_folder import RunFolder
from evenstep.user_code import Sources, imported, module_name, source_of

Digests = Mapping[str, str]  # by path


def save_code(folder: RunFolder, attempts: list[Attempt]) -> list[str]:
    """For the last attempt. Returns the files that have changed since the one before."""
    before = attempts[-2].get("code") if len(attempts) > 1 else None
    sources = _sources_now(before["digests"] if before else ())
    changed = differing_files([before["digests"], _digests(sources)]) if before else []
    number = before["attempt"] if before and not changed else len(attempts)
    attempts[-1]["code"] = {"attempt": number, "digests": {}}
    add_code(folder, attempts[-1], sources, replaces=number == len(attempts))
    return changed


def add_code(folder: RunFolder, attempt: Attempt, sources: Sources, replaces: bool = False) -> bool:
    """Returns whether any of the files is new to the attempt."""
    digests = attempt["code"]["digests"]
    new = {path: text for path, text in sources.items() if path not in digests}
    for path, text in new.items():
        target = copy_of(folder, attempt) / path
        if replaces or not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            with replacing(target) as file:
                file.write(text)
    digests |= _digests(new)
    return bool(new)


def copy_of(folder: RunFolder, attempt: Attempt) -> Path:
    number = int(attempt["code"]["attempt"])
    return folder.code if number == 1 else folder.code / f"attempt-{number}"


def digests_of(metadata: dict[str, Any]) -> Digests:
    """Of a whole run. A file that changed on the way has all its digests in one text."""
    versions: dict[str, list[str]] = {}
    for attempt in lasting_attempts(metadata):
        for path, digest in attempt.get("code", {}).get("digests", {}).items():
            if versions.setdefault(path, [])[-1:] != [digest]:
                versions[path].append(digest)
    return {path: "+".join(each) for path, each in versions.items()}


def changed_since(metadata: dict[str, Any]) -> list[str]:
    """The files that are not now as the run had them. Call it in the run's working directory."""
    then = digests_of(metadata)
    return differing_files([then, _digests(_sources_now(then))])


def differing_files(runs: Iterable[Digests]) -> list[str]:
    """One that only some runs import is no difference: their configs name other modules."""
    versions: dict[str, dict[str, str]] = {}
    for run in runs:
        for path, digest in run.items():
            versions.setdefault(module_name(path), {})[digest] = path
    return sorted({path for each in versions.values() if len(each) > 1 for path in each.values()})


def _sources_now(expected: Iterable[str]) -> Sources:
    """With files that may be imported only later, as inside a function."""
    sources = imported()
    known = set(map(module_name, sources))
    later = {path: source_of(path) for path in expected if module_name(path) not in known}
    return sources | {path: text for path, text in later.items() if text is not None}


def _digests(sources: Sources) -> dict[str, str]:
    return {path: _digest(text) for path, text in sorted(sources.items())}


@cache
def _digest(text: bytes) -> str:
    """The same for any comments, docstrings and layout."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):  # it is being edited
        return hashlib.sha256(text).hexdigest()[:12]
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            if ast.get_docstring(node) is not None:
                del node.body[0]
    return hashlib.sha256(ast.unparse(tree).encode(errors="replace")).hexdigest()[:12]
