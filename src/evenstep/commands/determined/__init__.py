"""`evenstep import`: a Determined experiment config as one of ours."""

import argparse
import sys
from pathlib import Path

import yaml

from evenstep.commands.determined.converting import Conversion
from evenstep.commands.determined.reading import Source
from evenstep.tracking.tables import printable


def import_config(options: argparse.Namespace, _arguments: list[str]) -> int:
    source = Source(Path(options.file).expanduser())
    conversion = Conversion(source)
    print(
        f"# @package _global_\n# Imported from {printable(source.path.name)}, a Determined config."
    )
    print(yaml.safe_dump(conversion.config, sort_keys=False), end="")
    remarks = [*conversion.remarks, *(f"Not carried over: {key}" for key in source.unread())]
    remarks.append("Determined keeps the model, data and optimizer in code. Choose them as groups.")
    print("\n".join(map(printable, remarks)), file=sys.stderr)
    return 0
