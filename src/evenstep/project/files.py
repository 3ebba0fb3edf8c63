"""Reading and writing a project's files, and calling git on them."""

import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import evenstep
from evenstep.errors import UserError
from evenstep.project.base import Files
from evenstep.storage import replacing

ENGINE = Path(evenstep.__file__).resolve().parent
LAB = "evenstep_lab"
# pyproject.toml puts the same paths into the wheel, under evenstep/template.
SHIPPED = (
    *("Makefile", "pyproject.toml", "README.md", "CHANGELOG.md", "LICENSE", ".gitignore"),
    *(".pre-commit-config.yaml", ".github", "docs", "mkdocs.yml", "examples", "scripts"),
    *("tests/conftest.py", "tests/support", "tests/lab"),
)


def read_files(sources: dict[str, Path]) -> Files:
    """Each source is a file or a folder, by the name that it is to have."""
    files = {
        (Path(name) / path.relative_to(source)).as_posix(): path.read_bytes()
        for name, source in sources.items()
        for path in _walk(source)
    }
    this_machines = [n for n in files if n.startswith("conf/local/") and not n.endswith(".md")]
    return {name: content for name, content in files.items() if name not in this_machines}


def _walk(source: Path) -> Iterator[Path]:
    if source.is_file():
        yield source
        return
    for path in sorted(source.iterdir()):
        if path.name != "__pycache__" and path not in (ENGINE / "conf", ENGINE / "template"):
            yield from _walk(path)


def write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(content)
    if path.suffix == ".sh":
        path.chmod(0o755)


def git(
    folder: Path, *arguments: str, check: bool = True, env: dict[str, str] | None = None
) -> str:
    """What it prints. That is empty if it fails, and `check` is off."""
    return git_bytes(folder, *arguments, check=check, env=env).decode(errors="surrogateescape")


def git_bytes(
    folder: Path, *arguments: str, check: bool = True, env: dict[str, str] | None = None
) -> bytes:
    if (program := shutil.which("git")) is None:
        raise UserError("a project is a git repository, and git is not installed. Install it.")
    done = subprocess.run([program, *arguments], cwd=folder, env=env, capture_output=True)
    if check and done.returncode:
        raise UserError(f"git failed: {done.stderr.decode(errors='replace').strip()}")
    return b"" if done.returncode else done.stdout
