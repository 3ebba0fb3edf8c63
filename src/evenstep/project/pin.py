"""Which engine a project depends on: a commit that others can fetch, or a wheel that it carries.

Never a bare name, which would ask PyPI for whatever has that name there.
"""

import hashlib
import json
import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import evenstep
from evenstep.config.groups import shipped_conf_folder, template_root
from evenstep.errors import UserError
from evenstep.project.base import Files
from evenstep.project.files import ENGINE, LAB, SHIPPED, git, read_files, write_file


class Pin(NamedTuple):
    url: str  # for a requirement in pyproject.toml
    files: Files  # that the project must carry for it


def pin_of_this_engine() -> Pin:
    if url := _installed_from() or _pushed_to():
        return Pin(url, {})
    name, content = _wheel()
    return Pin(f"{{root:uri}}/engine/{name}", {f"engine/{name}": content})


def _installed_from() -> str | None:
    for installed in metadata.distributions(name="evenstep", path=[str(ENGINE.parent)]):
        origin = json.loads(installed.read_text("direct_url.json") or "{}")
        if origin.get("vcs_info", {}).get("vcs") == "git":
            return f"git+{origin['url']}@{origin['vcs_info']['commit_id']}"
    return None


def _pushed_to() -> str | None:
    """For a clone without edits, whose commit its remote has."""
    root = template_root()
    if not (root / ".git").exists() or git(root, "status", "--porcelain"):
        return None
    if not git(
        root, "branch", "--remotes", "--contains", "HEAD", "--list", "origin/*", check=False
    ):
        return None
    url = git(root, "remote", "get-url", "origin").strip()
    url = re.sub(r"^([\w.-]+@[\w.-]+):/?", r"ssh://\1/", url)  # as in git@host:lab/evenstep
    url = re.sub(r"^(https?://)[^/]*@", r"\1", url)  # which may hold a token
    if not url.startswith(("https://", "http://", "ssh://")):  # a folder, which only we can see
        return None
    return f"git+{url}@{git(root, 'rev-parse', 'HEAD').strip()}"


def _wheel() -> tuple[str, bytes]:
    """The same sources give the same bytes, in a clone or in an install."""
    sources = {name: template_root() / name for name in SHIPPED}
    sources |= {
        "conf": shipped_conf_folder(),
        "src/evenstep": ENGINE,
        f"src/{LAB}": ENGINE.parent / LAB,
    }
    files = read_files(sources)
    pyproject = re.sub(rb"(?m)^version = .*", b"version = @", files["pyproject.toml"], count=1)
    hashed = hashlib.sha256(repr(sorted((files | {"pyproject.toml": pyproject}).items())).encode())
    # pip keeps what it has if the version is the same.
    version = f'version = "{evenstep.__version__}+g{hashed.hexdigest()[:8]}"'
    files["pyproject.toml"] = pyproject.replace(b"version = @", version.encode())
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in files.items():
            write_file(Path(scratch, name), content)
        command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel"]
        built = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
        if built.returncode:
            raise UserError(f"the engine's wheel cannot be built: {built.stderr.strip()}")
        (path,) = Path(scratch, "dist").iterdir()
        return path.name, path.read_bytes()
