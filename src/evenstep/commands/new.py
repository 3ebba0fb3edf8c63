"""`evenstep new`."""

import argparse
import shlex
from pathlib import Path

import evenstep
from evenstep.commands.command import Command


def new(options: argparse.Namespace, _arguments: list[str]) -> int:
    from evenstep.project.create import create_project

    package = create_project(Path(options.path), options.package)
    print(
        f"Created {options.path} from evenstep {evenstep.__version__}. "
        f"Your code is in src/{package}/, and its configs in conf/.\n"
        f"  cd {shlex.quote(options.path)}\n  make train"
    )
    return 0


COMMAND = Command(
    new,
    "PATH",
    "Create a project of your own.",
    {
        "path": {"metavar": "PATH", "help": "a folder that is empty, or not there yet"},
        "--package": {"help": "the name of your package (default: after the folder)"},
    },
)
