"""The commands and their options, `--help` and shell completion. Imports nothing slow."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evenstep.commands.config.groups import conf_folder, description, groups
from evenstep.commands.config.trees import dotted, leaves


@dataclass(frozen=True)
class Command:
    function: str
    usage: str
    summary: str
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    trains: bool = False


def _switch(text: str) -> dict[str, Any]:
    return {"action": "store_true", "help": text}


_RUN = {"metavar": "RUN", "help": "a run's folder"}

COMMANDS = {
    "train": Command(
        "train.train", "[overrides]", "Train, or go on with the run in hydra.run.dir.", trains=True
    ),
    "plan": Command(
        "plan.plan",
        "[RUN] [overrides]",
        "Print the plan, and train nothing.",
        {"--json": _switch("print plan.json instead")},
    ),
    "resume": Command(
        "train.resume", "RUN [overrides]", "Go on with a run.", {"run": _RUN}, trains=True
    ),
    "fork": Command(
        "train.fork",
        "RUN [overrides]",
        "Start a new run from an old one's config and checkpoint.",
        {
            "run": _RUN,
            "--checkpoint": {"default": "last", "help": "last (default), best or a file's name"},
            "--weights-only": _switch("start at step 0, with only the weights"),
        },
        trains=True,
    ),
    "eval": Command(
        "evaluate.evaluate",
        "RUN [overrides]",
        "Score a checkpoint.",
        {
            "run": _RUN,
            "--split": {"choices": ["val", "test"], "default": "val"},
            "--checkpoint": {"help": "best (default, if there is one), last or a file's name"},
            "--predictions": {"metavar": "CSV", "help": "write a row for each record"},
            "--json": _switch("print the scores as JSON"),
        },
    ),
    "show": Command(
        "show.show",
        "[RUN] [overrides] --step N",
        "List and draw the records of a step.",
        {
            "--step": {"type": int, "default": 1, "metavar": "N", "help": "the first is 1"},
            "--out": {"metavar": "PNG", "help": "default: step-N.png"},
        },
    ),
    "check": Command("check.check", "[RUN] [overrides]", "Read all the data, and report faults."),
    "profile": Command(
        "profile.profile",
        "[RUN] [overrides]",
        "Say whether the loader or the model bounds the speed.",
        {
            "--seconds": {"type": float, "default": 25.0, "help": "time to measure for (25)"},
            "--json": _switch("print the findings as JSON"),
        },
    ),
    "report": Command(
        "report.report",
        "FOLDER",
        "Compare the runs in a folder: a table, report.csv and report.html.",
        {"folder": {"metavar": "FOLDER", "help": "a run, a sweep, or a folder of them"}},
    ),
    "import": Command(
        "determined.import_config",
        "FILE",
        "Print a Determined experiment config as one of ours.",
        {"file": {"metavar": "FILE"}},
    ),
    "new": Command(
        "new.new",
        "PATH",
        "Stamp a project of your own.",
        {
            "path": {"metavar": "PATH", "help": "a folder that is empty, or not there yet"},
            "--package": {"help": "the name of your package (default: after the folder)"},
        },
    ),
}

_FLAGS = ("--multirun", "--config-dir", "--cfg", "--resolve", "--help")
_OVERRIDES = """\
Overrides are Hydra's: group=choice, key=value, +new.key=value.
  --multirun        a job for each of a=1,2 b=x,y
  --cfg job         print every key and its value
  --config-dir DIR  more choices, which win over those here"""


def overview(arguments: list[str], commands: bool = True) -> str:
    lines = []
    if commands:
        lines += ["evenstep: the same config is the same experiment.", ""]
        lines += [f"  {f'{name} {c.usage}':<33}{c.summary}" for name, c in COMMANDS.items()]
        lines += [f"  {'completion bash|zsh':<33}Print the line that sets up Tab completion.", ""]
    lines += [_OVERRIDES, ""]
    for group, choices in sorted(groups(_folders(arguments)).items()):
        if group != "local":
            lines += [f"{group}=", *(f"  {n:<20}{description(p)}" for n, p in choices.items())]
    return "\n".join(lines)


def completion_script(arguments: list[str]) -> str:
    line = "complete -o default -o nospace -C evenstep evenstep"
    is_zsh = any("zsh" in each for each in arguments)
    return f"autoload -U +X bashcompinit && bashcompinit\n{line}" if is_zsh else line


def complete(line: str) -> list[str]:
    """What may stand for the last word. With none, the shell offers file names."""
    *before, word = line.split(" ")
    before = [each for each in before if each]
    if len(before) < 2:
        return [f"{name} " for name in COMMANDS if name.startswith(word)]
    if (command := COMMANDS.get(before[1])) is None:
        return []
    if word.startswith("-"):
        flags = [*command.options, *(_FLAGS if "overrides" in command.usage else ())]
        return [f"{flag} " for flag in flags if flag.startswith(word)]
    if "overrides" not in command.usage or ("run" in command.options and len(before) == 2):
        return []
    known = groups(_folders(before))
    key, equals, value = word.partition("=")
    if equals:  # the shell breaks words at the `=`
        done, comma, last = value.rpartition(",")
        return [f"{done}{comma}{name}" for name in known.get(key, ()) if name.startswith(last)]
    return sorted(f"{name}=" for name in {*known, *_keys(known)} if name.startswith(word))


def _keys(known: dict[str, dict[str, Path]]) -> set[str]:
    import yaml

    files = [("", conf_folder() / "config.yaml")]
    files += [(group, path) for group, choices in known.items() for path in choices.values()]
    keys = set()
    for group, file in files:
        text = file.read_text(encoding="utf-8-sig", errors="replace")
        prefix = (group,) if group and "@package _global_" not in text else ()
        try:
            paths = [path for path, _ in leaves(yaml.safe_load(text)) if path]
        except yaml.YAMLError:
            continue
        plain = (p for p in paths if all(type(k) is str and k[0] != "_" for k in p))
        keys |= {dotted((*prefix, *path)) for path in plain}
    return keys


def _folders(arguments: list[str]) -> list[Path]:
    words = [part for each in arguments for part in each.split("=", 1)]
    pairs = zip(words, words[1:], strict=False)  # noqa: RUF007
    return [Path(b).expanduser() for a, b in pairs if a in ("--config-dir", "-cd")] + [
        conf_folder()
    ]
