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
    lines += [f"  {f'{name} {c.usage}':<32} {c.summary}" for name, c in COMMANDS.items()]
    lines += [f"  {'completion bash|zsh':<33}Print the line that sets up Tab completion.", ""]
    lines += [OVERRIDES, ""]
    for group, choices in sorted(groups(config_folders(arguments)).items()):
        if group != "local":
            lines += [f"{group}=", *(f"  {n:<19} {description(p)}" for n, p in choices.items())]
    return "\n".join([*lines, "", f"The manual starts at {template_root() / 'README.md'}"])


def config_folders(arguments: list[str]) -> list[Path]:
    """Those of `--config-dir`, and then `conf/`. Read without Hydra, which is slow to import."""
    words = [part for each in arguments for part in each.split("=", 1)]
    named = [value for flag, value in itertools.pairwise(words) if flag in ("--config-dir", "-cd")]
    return [*(Path(each).expanduser() for each in named), conf_folder()]
