"""The command line. It imports a command only when it runs, so that `--help` returns at once."""

import argparse
import importlib
import os
import signal
import sys
from typing import Any

from evenstep.commands.help import COMMANDS, complete, completion_script, overview
from evenstep.commands.running.failures import report
from evenstep.errors import UserError, nearest


def run() -> None:
    if "COMP_LINE" in os.environ:
        print(
            "\n".join(complete(os.environ["COMP_LINE"][: int(os.environ.get("COMP_POINT", 9999))]))
        )
        return
    signal.signal(signal.SIGINT, lambda *_: os._exit(128 + signal.SIGINT))
    for stream in (sys.stdout, sys.stderr):  # a file's name may not be in the terminal's encoding
        getattr(stream, "reconfigure", dict)(errors="backslashreplace")
    sys.exit(main(sys.argv[1:]))


def main(arguments: list[str]) -> int:
    try:
        return _dispatch(arguments)
    except UserError as error:
        report(error)
        return 1
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _dispatch(arguments: list[str]) -> int:
    name, *rest = arguments or ["--help"]
    if name in ("-h", "--help", "help"):
        print(overview(rest))
        return 0
    if name == "--version":
        from evenstep import __version__

        print(__version__)
        return 0
    if name == "completion" or {"-sc", "--shell-completion"} & {*arguments}:
        print(completion_script(arguments))
        return 0
    if name not in COMMANDS:
        advice = f"To train: evenstep train {name}" if "=" in name else nearest(name, COMMANDS)
        raise UserError(f"{name} is no command. {advice}")
    command = COMMANDS[name]
    if (
        os.environ.get("WORLD_SIZE", "1") != "1"
        and "LOCAL_RANK" in os.environ
        and not command.trains
    ):
        raise UserError(f"evenstep {name} is one process. Run it without torchrun.")
    options, rest = _parse(name, rest)
    module, _, function = command.function.rpartition(".")
    code: Any = importlib.import_module(f"evenstep.commands.{module}")
    return getattr(code, function)(options, rest)


def _parse(name: str, arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    command = COMMANDS[name]
    parser = argparse.ArgumentParser(
        f"evenstep {name}",
        f"%(prog)s {command.usage}",
        command.summary,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    for flag, settings in command.options.items():
        parser.add_argument(flag, **settings)
    if "overrides" not in command.usage:
        return parser.parse_args(arguments), []
    if {"-h", "--help"} & {*arguments}:
        parser.epilog = overview(arguments, commands=False)
    return parser.parse_known_args(arguments)
