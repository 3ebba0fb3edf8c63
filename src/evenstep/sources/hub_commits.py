"""Pins what a run takes from the Hugging Face Hub to the commits that it started with."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

_pins: list[dict[str, str]] = [{}]


@contextmanager
def pinned(commits: dict[str, str]) -> Iterator[None]:
    """Inside it, `hub_commit` answers from `commits`, and adds to them what it looks up."""
    _pins.append(commits)
    try:
        yield
    finally:
        _pins.pop()


def hub_commit(name: str, kind: Literal["model", "dataset"] = "model") -> tuple[str, str | None]:
    """The repository and the `revision` to load. A run gets the same commit every time.

    Args:
        name: A Hub name, which may end in `@revision`. A folder is returned as it is.
        kind: `model`, also for a tokenizer, or `dataset`.
    """
    if Path(name).exists():
        return name, None
    repository, _, revision = name.partition("@")
    commits, key = _pins[-1], f"{kind} {name}"
    if key not in commits:
        with suppress(OSError, ValueError):  # the library that loads it says what is wrong
            commits[key] = _look_up(repository, kind, revision or None)
    return repository, commits.get(key, revision or None)


def _look_up(repository: str, kind: str, revision: str | None) -> str:
    import huggingface_hub

    if kind == "dataset":
        return str(huggingface_hub.dataset_info(repository, revision=revision).sha)
    # The cache names its folder after the commit, and answers offline too.
    return Path(
        huggingface_hub.hf_hub_download(repository, "config.json", revision=revision)
    ).parent.name
