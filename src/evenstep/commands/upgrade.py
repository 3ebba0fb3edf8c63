"""`evenstep upgrade`."""

import argparse
from pathlib import Path

import evenstep
from evenstep.commands.command import Command, switch
from evenstep.config.groups import template_root


def upgrade(options: argparse.Namespace, _arguments: list[str]) -> int:
    from evenstep.project.upgrade import upgrade_project

    done = upgrade_project(Path(options.path), options.drop_engine)
    if not (done.changed or done.conflicts):
        print(f"{options.path} is up to date with evenstep {evenstep.__version__}.")
        return 0
    since = "" if done.since == evenstep.__version__ else f" from evenstep {done.since}"
    print(
        f"Upgraded {options.path}{since} to this build of {evenstep.__version__}: "
        f"{done.changed} file(s) changed, and nothing is committed."
    )
    if done.conflicts:
        print("Resolve these conflicts by hand:", *done.conflicts, sep="\n  ")
    print(
        f"Read {template_root() / 'CHANGELOG.md'}, and run `make test` in the project, which "
        "installs what is new.\n"
        "To undo it: git stash --include-untracked"
    )
    return 1 if done.conflicts else 0


COMMAND = Command(
    upgrade,
    "PATH",
    "Bring a project up to this release, and keep its edits.",
    {
        "path": {"metavar": "PATH", "help": "a project that `evenstep new` made, committed to git"},
        "--drop-engine": switch(
            "remove an edited copy of the engine, and keep its edits as a patch"
        ),
    },
)
