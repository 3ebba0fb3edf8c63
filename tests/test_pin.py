"""A project's pin of a clone."""

import subprocess
from pathlib import Path

import pytest

from evenstep.project import pin
from support.files import put


def git(*arguments):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    return subprocess.check_output(["git", *identity, *arguments], text=True).strip()


@pytest.mark.parametrize(
    ("remote", "url"),
    [
        ("https://me:madeUp@host.invalid/lab/e.git", "git+https://host.invalid/lab/e.git"),
        ("git@host.invalid:lab/e.git", "git+ssh://git@host.invalid/lab/e.git"),
        ("/a/folder", None),
    ],
)
def test_a_clone_is_pinned_only_to_a_commit_that_others_can_fetch(monkeypatch, remote, url):
    monkeypatch.setattr(pin, "template_root", Path.cwd)
    git("init"), git("remote", "add", "origin", remote), git("commit", "--allow-empty", "-m", "a")
    assert pin._pushed_to() is None
    git("update-ref", "refs/remotes/origin/main", "HEAD")
    assert pin._pushed_to() == (url and f"{url}@{git('rev-parse', 'HEAD')}")
    put("edit.py", "")
    assert pin._pushed_to() is None
