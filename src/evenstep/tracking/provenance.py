"""What each attempt of a run was made with, besides its code: git's commit, packages and device."""

import platform
import re
import subprocess
import sys
from contextlib import suppress
from importlib import metadata as installed
from pathlib import Path
from typing import Any

import torch

from evenstep import __version__
from evenstep.storage import write_text
from evenstep.tracking.run_folder import RunFolder
from evenstep.user_code import imported, module_name

ATTEMPTS = "sittings"  # the key under which `run.json` stores them
Attempt = dict[str, Any]


def describe_attempt(step: int, world_size: int, device: torch.device) -> Attempt:
    commit = _git("rev-parse", "HEAD")
    return {
        "step": step,
        "world_size": world_size,
        "device": device_name(device),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "git_commit": commit,
        "git_dirty": _is_dirty() if commit else None,
    }


def lasting_attempts(metadata: dict[str, Any], first: int = 0, last: int = 2**63) -> list[Attempt]:
    """Those that trained the steps from `first` to `last`, and were not trained over."""
    found: list[Attempt] = []
    for attempt in metadata.get(ATTEMPTS, ()):
        found = [*(each for each in found if each["step"] < attempt["step"]), attempt]
    since = max((n for n, each in enumerate(found) if each["step"] < first), default=0)
    return found[since : since + 1] + [each for each in found[since + 1 :] if each["step"] < last]


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"cuda: {torch.cuda.get_device_name(device)}"
    names = []
    with suppress(OSError):
        names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"cpu: {[*names, platform.machine()][0]}, {torch.backends.cpu.get_cpu_capability()}"


def installed_packages() -> dict[str, str]:
    """Of every folder that Python imports from. Of two with one name, the first is in use."""
    found = {"evenstep": __version__}
    for folder in sys.path:
        # A folder's name holds both, and parsing every package's metadata would take a second.
        for path in Path(folder).glob("*.*-info"):
            name, version, *_ = [*path.stem.split("-"), ""]
            with suppress(Exception):  # damaged metadata is no reason not to train
                found.setdefault(name, version or installed.Distribution.at(path).version)
    return dict(sorted(found.items(), key=lambda package: package[0].lower()))


def write_packages(folder: RunFolder, attempt: int) -> None:
    lines = (f"{name}=={version}\n" for name, version in installed_packages().items())
    write_text(_packages_file(folder, attempt), "".join(lines))


def read_packages(folder: RunFolder, metadata: dict[str, Any]) -> dict[str, str]:
    """Of the last attempt."""
    with suppress(OSError):
        lines = _packages_file(folder, len(metadata.get(ATTEMPTS, ()))).read_text().splitlines()
        return dict(line.partition("==")[::2] for line in lines)
    return {}


def _packages_file(folder: RunFolder, attempt: int) -> Path:
    return folder.path / ("packages.txt" if attempt <= 1 else f"packages-{attempt}.txt")


def _is_dirty() -> bool:
    """Whether the commit lacks an edit, or a file that the run has imported."""
    top = Path(_git("rev-parse", "--show-toplevel") or "").resolve()
    files = [getattr(sys.modules[module_name(path)], "__file__", "") for path in imported()]
    inside = [str(path) for each in files if top in (path := Path(each).resolve()).parents]
    is_new = inside and _git("--literal-pathspecs", "ls-files", "--others", "--", *inside)
    return bool(is_new or _git("diff", "HEAD", "--name-only"))


def _git(*arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()
