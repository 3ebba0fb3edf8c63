"""`evenstep import`."""

import argparse
import sys
from pathlib import Path

from evenstep.commands.command import Command


def import_config(options: argparse.Namespace, _arguments: list[str]) -> int:
    import yaml

    from evenstep.config.determined.convert import Conversion
    from evenstep.config.determined.read import Source
    from evenstep.reports.tables import printable

    source = Source(Path(options.file).expanduser())
    conversion = Conversion(source)
    print("# @package _global_")
    print(f"# Imported from {printable(source.path.name)}, a Determined config.")
    print(yaml.safe_dump(conversion.config, sort_keys=False), end="")
    remarks = [*conversion.remarks, *(f"Not carried over: {key}" for key in source.unread())]
    remarks.append("Determined keeps the model, data and optimizer in code. Choose them as groups.")
    print("\n".join(map(printable, remarks)), file=sys.stderr)
    return 0


COMMAND = Command(
    import_config,
    "FILE",
    "Print a Determined experiment config as one of ours.",
    {"file": {"metavar": "FILE", "help": "the experiment config"}},
)
