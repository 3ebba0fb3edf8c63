"""`--help`."""

import itertools
from pathlib import Path

from evenstep.commands.catalog import COMMANDS
from evenstep.config.groups import conf_folder, description, groups, template_root

OVERRIDES = """\
Overrides are Hydra's: group=choice, key=value, +new.key=value.
  --multirun        a job for each of a=1,2 b=x,y
  --cfg job         print every key and its value
  --config-dir DIR  more choices, which win over those here
  --trust           let a run from elsewhere call the code that its config names"""


def overview(arguments: list[str]) -> str:
    lines = ["evenstep: the same config is the same experiment.", ""]
    summaries = {name: command.summary for name, command in COMMANDS.items()}
    summaries["completion"] = "Print the line that sets up Tab completion, for bash or zsh."
    lines += [
        *_aligned(summaries),
        "",
        "`evenstep COMMAND --help` gives a command's arguments.",
        "",
    ]
    lines += [OVERRIDES, ""]
    for group, choices in sorted(groups(config_folders(arguments)).items()):
        if group != "local":
            lines += [f"{group}=", *_aligned({n: description(p) for n, p in choices.items()})]
    return "\n".join([*lines, "", f"The manual starts at {template_root() / 'README.md'}"])


def _aligned(descriptions: dict[str, str]) -> list[str]:
    width = max(map(len, descriptions), default=0)
    return [f"  {name:<{width}}  {text}" for name, text in descriptions.items()]


def config_folders(arguments: list[str]) -> list[Path]:
    """Those of `--config-dir`, and then `conf/`. Read without Hydra, which is slow to import."""
    words = [part for each in arguments for part in each.split("=", 1)]
    named = [value for flag, value in itertools.pairwise(words) if flag in ("--config-dir", "-cd")]
    return [*(Path(each).expanduser() for each in named), conf_folder()]
