"""The entry point: picks the command, and turns a user's mistake into a message."""

import argparse
import io
import os
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout

from evenstep.commands.catalog import COMMANDS
from evenstep.commands.completion import complete, completion_script
from evenstep.commands.help import OVERRIDES, overview
from evenstep.errors import UserError, nearest
from evenstep.launch.failures import report
from evenstep.secret_values import scrubbing
from evenstep.user_code import watch_imports


def run() -> None:
    if "COMP_LINE" in os.environ:
        line = os.environ["COMP_LINE"][: int(os.environ.get("COMP_POINT", 9999))]
        print("\n".join(complete(line)))
        return
    signal.signal(signal.SIGINT, lambda *_: os._exit(128 + signal.SIGINT))
    for stream in (sys.stdout, sys.stderr):  # a file's name may not be in the terminal's encoding
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        sys.exit(main(sys.argv[1:]))
    except Exception as error:  # Python's own traceback would show any secret in it
        report(error)
        sys.exit(1)


def main(arguments: list[str]) -> int:
    watch_imports()
    try:
        with redirect_stdout(scrubbing(sys.stdout)), redirect_stderr(scrubbing(sys.stderr)):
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
        raise UserError(f"{name} is not a command. {advice}")
    command = COMMANDS[name]
    is_one_of_many = os.environ.get("WORLD_SIZE", "1") != "1" and "LOCAL_RANK" in os.environ
    if is_one_of_many and not command.runs_under_torchrun:
        raise UserError(f"evenstep {name} is one process. Run it without torchrun.")
    return command.run(*_parse(name, rest))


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
    if not command.takes_overrides:
        return parser.parse_args(arguments), []
    parser.epilog = f"{OVERRIDES}\n\n`evenstep --help` lists the groups and their choices."
    return parser.parse_known_args(arguments)
