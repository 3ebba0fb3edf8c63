"""Makes a copy of this project, with the lab package under the user's name."""

import keyword
import re
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import evenstep
from evenstep.config.groups import conf_folder
from evenstep.errors import UserError
from evenstep.project import base

# pyproject.toml puts the same paths into the wheel, under evenstep/template.
CARRIED = (
    *("Makefile", "pyproject.toml", "LICENSE", ".gitignore", ".pre-commit-config.yaml", ".github"),
    "CHANGELOG.md",
    *("docs", "examples", "scripts", "tests/conftest.py", "tests/support", "tests/lab"),
)
_ENGINE = Path(evenstep.__file__).resolve().parent
_TEXT = (".py", ".yaml", ".toml", ".md", ".sh")
_IMPORTED = {"evenstep", "hydra", "numba", "numpy", "omegaconf", "pytest", "timm", "torch", "tqdm"}
_IMPORTED |= {"torchvision", "wandb", "yaml", "optuna", "datasets", "lightning", "support"}
_IMPORTED |= {"bs4"}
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
    try:
        files = project_files(package)
        for name, content in (files | {base.NAME: base.packed(files)}).items():
            write_file(folder / name, content)
    except OSError as error:
        raise UserError(f"{error.filename} cannot be written: {error.strerror}.") from error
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


def write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    if path.suffix == ".sh":
        path.chmod(0o755)


def template_root() -> Path:
    is_installed = conf_folder().parent == _ENGINE
    return _ENGINE / "template" if is_installed else conf_folder().parent


def lab_package(root: Path) -> str:
    pyproject = (root / "pyproject.toml").read_text(encoding="utf-8")
    if not (found := re.search(r'packages *= *\[\s*"src/evenstep",\s*"src/(\w+)"', pyproject)):
        raise UserError(
            f"{root / 'pyproject.toml'} does not name the project's package.\n"
            'Its list of packages must start with "src/evenstep", "src/YOUR_PACKAGE".'
        )
    return found[1]


def project_files(package: str) -> base.Files:
    engine, root, files = _ENGINE, template_root(), {}
    lab = lab_package(root)
    sources = {name: root / name for name in CARRIED}
    sources |= {
        "conf": conf_folder(),
        "src/evenstep": engine,
        f"src/{package}": engine.parent / lab,
    }
    sources["README.md"] = Path(__file__).with_name("new_readme.md")
    for name, source in sources.items():
        for path in _walk(source, skipping=[engine / "conf", engine / "template"]):
            target, content = Path(name) / path.relative_to(source), path.read_bytes()
            if target.parts[:2] == ("conf", "local") and target.suffix != ".md":
                continue  # this machine's own
            if name != "src/evenstep" and path.suffix in _TEXT:
                text = re.sub(rf"\b{lab}\b|<package>", package, content.decode())
                content = (
                    _own_pyproject(text, package) if name == "pyproject.toml" else text
                ).encode()
            files[str(target)] = content
    return files


def _walk(source: Path, skipping: list[Path]) -> Iterator[Path]:
    if source.is_file():
        yield source
        return
    for path in sorted(source.iterdir()):
        if path.name != "__pycache__" and path not in skipping:
            yield from _walk(path, skipping)


def _own_pyproject(text: str, package: str) -> str:
    old, name = re.findall(r'(?m)^name = "(.+)"', text)[0], package.replace("_", "-")
    text = text.replace(f'name = "{old}"', f'name = "{name}"', 1).replace(f'"{old}[', f'"{name}[')
    text = re.sub(r"(?m)^description = .*", 'description = "Experiments on evenstep."', text)
    text = re.sub(r"(?m)^version = .*", 'version = "0.1.0"', text)  # the project's own
    text = text.partition("\n[tool.evenstep]")[0]
    return f'{text}\n[tool.evenstep]\nstamped_from = "{evenstep.__version__}"\n'
