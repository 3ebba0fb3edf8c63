"""Tab completion for bash and zsh."""

from pathlib import Path

from evenstep.commands.catalog import COMMANDS
from evenstep.commands.help import config_folders
from evenstep.config.groups import conf_folder, groups
from evenstep.config.trees import dotted, leaves

_FLAGS = ("--multirun", "--config-dir", "--cfg", "--resolve", "--help")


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
        flags = [*command.options, *(_FLAGS if command.takes_overrides else ())]
        return [f"{flag} " for flag in flags if flag.startswith(word)]
    if not command.takes_overrides or ("run" in command.options and len(before) == 2):
        return []
    known = groups(config_folders(before))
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
