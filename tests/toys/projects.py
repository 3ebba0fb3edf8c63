"""Installs a project that `evenstep new` made, without a network."""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path


def install(project):
    """Into a venv that borrows the other packages from this one. Returns its Python."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project / ".venv"], check=True)
    (packages,) = project.glob(".venv/lib/*/site-packages")
    borrowed = [
        sysconfig.get_path("purelib"),
        *(p for p in sys.path if p.endswith("site-packages")),
    ]
    (packages / "zz_borrowed.pth").write_text("\n".join(borrowed))
    python = project / ".venv/bin/python"
    pip = [
        python,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-build-isolation",
        "--editable",
        project,
    ]
    subprocess.run(pip, check=True, capture_output=True)
    where = subprocess.check_output([python, "-c", "import evenstep; print(evenstep)"], text=True)
    assert Path(re.search(r"from '(.*)'", where)[1]).is_relative_to(packages)
    return python
