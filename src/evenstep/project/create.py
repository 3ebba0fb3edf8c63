"""Makes a project: the template, with the lab under the user's name, and a pin of the engine."""

import keyword
import re
import sys
import unicodedata
from pathlib import Path

import evenstep
from evenstep.config.groups import shipped_conf_folder, template_root
from evenstep.errors import UserError
from evenstep.project import base
from evenstep.project.files import ENGINE, LAB, git, read_files, write_file
from evenstep.project.pin import pin_of_this_engine

_CARRIED = (
    *("Makefile", "LICENSE", ".gitignore", ".pre-commit-config.yaml", ".github"),
    *("scripts/torchrun.sh", "scripts/slurm.sh", "tests/conftest.py", "tests/lab"),
    *(f"tests/support/{name}.py" for name in ("__init__", "chats", "files", "runs", "texts")),
)
_TEXT = (".py", ".yaml", ".toml", ".md", ".sh")
_IMPORTED = {"evenstep", "hydra", "numba", "numpy", "omegaconf", "pytest", "timm", "torch", "tqdm"}
_IMPORTED |= {"torchvision", "wandb", "yaml", "optuna", "datasets", "lightning", "support"}
_IMPORTED |= {LAB, "evenstep_conf"}
_IMPORTED |= {"conf", "data", "docs", "examples", "runs", "scripts", "src", "sweeps", "tests"}


def create_project(path: Path, package: str | None) -> str:
    """Returns the name of the user's package."""
    folder = path.expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{path} is not an empty folder. Name a new one.")
    package = package or _package_after(folder.name)
    if not _is_usable(package):
        raise UserError(
            f"--package {package} is taken, or is not a valid name for a Python package.\n"
            "Use lower-case letters, digits and underscores, such as my_lab."
        )
    git(Path.cwd(), "--version")  # before anything is written
    try:
        files = project_files(package)
        for name, content in (files | {base.NAME: base.packed(files)}).items():
            write_file(folder / name, content)
    except OSError as error:
        raise UserError(f"{error.filename} cannot be written: {error.strerror}.") from error
    git(folder, "init")
    git(folder, "add", "--all", "--force")
    has_author = git(folder, "var", "GIT_COMMITTER_IDENT", check=False)
    author = () if has_author else ("-c", "user.name=evenstep", "-c", "user.email=")
    git(folder, *author, "commit", "--message", f"Start from evenstep {evenstep.__version__}")
    return package


def _is_usable(package: str) -> bool:
    is_taken = package in _IMPORTED or package in sys.stdlib_module_names
    is_name = re.fullmatch(r"[a-z]([a-z0-9_]*[a-z0-9])?", package) and not keyword.iskeyword(
        package
    )
    return bool(is_name) and not is_taken


def _package_after(folder: str) -> str:
    plain = unicodedata.normalize("NFKD", folder).encode("ascii", "ignore").decode().lower()
    name = re.sub(r"[^a-z0-9]+", "_", plain).strip("_")
    return next(each for each in (name, f"{name}_lab", f"lab_{name}", "my_lab") if _is_usable(each))


def project_files(package: str) -> base.Files:
    sources = {name: template_root() / name for name in _CARRIED}
    sources |= {"conf": shipped_conf_folder(), f"src/{package}": ENGINE.parent / LAB}
    sources["README.md"] = Path(__file__).with_name("new_readme.md")
    files, pin = read_files(sources), pin_of_this_engine()
    for name, content in files.items():
        if name.endswith(_TEXT):
            files[name] = re.sub(rf"\b{LAB}\b|<package>", package, content.decode()).encode()
    return files | pin.files | {"pyproject.toml": _pyproject(package, pin.url).encode()}


def _pyproject(package: str, url: str) -> str:
    """With each of the engine's extras, and its settings for the tests and the linters."""
    engines = (template_root() / "pyproject.toml").read_text(encoding="utf-8")
    extras = engines.partition("[project.optional-dependencies]")[2].partition("\n[")[0]
    names = re.findall(r"(?m)^(\w+) = ", extras)
    values = {
        "<name>": package.replace("_", "-"),
        "<package>": package,
        "<engine>": url,
        "<extras>": "\n".join(f'{name} = ["evenstep[{name}] @ {url}"]' for name in names),
        "<tools>": engines[engines.index("[tool.pytest") :].replace(LAB, package).strip(),
        "<version>": evenstep.__version__,
    }
    template = Path(__file__).with_name("new_pyproject.txt").read_text(encoding="utf-8")
    return re.sub(r"<\w+>", lambda found: values[found[0]], template)
