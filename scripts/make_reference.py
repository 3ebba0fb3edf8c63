"""Writes the manual's reference pages: `make reference`. With --check it only compares them."""

import sys
from pathlib import Path

from reference import keys, names

from evenstep.checks.combinations import REFUSED
from evenstep.commands.catalog import COMMANDS
from evenstep.commands.help import OVERRIDES

ROOT = Path(__file__).parents[1]
MARK = "<!-- Written by scripts/make_reference.py. Edit its sources, and run `make reference`. -->"


def commands() -> str:
    parts = [
        "# Commands\n",
        f"`python -m evenstep` is the same as `evenstep`.\n\n```text\n{OVERRIDES}\n```\n",
    ]
    for name, command in COMMANDS.items():
        parts += [f"## {name}\n", f"`evenstep {name} {command.usage}`\n", f"{command.summary}\n"]
        lines = []
        for flag, option in command.options.items():
            shown = flag if flag.startswith("-") else option.get("metavar", flag)
            choices = f" ({', '.join(option['choices'])})" if "choices" in option else ""
            lines.append(f"- `{shown}`{choices}: {option['help']}\n")
        parts += ["".join(lines)] if lines else []
    return "\n".join(parts)


def refused() -> str:
    rows = [f"| `{first.name}` | {second.name} | {reason} |\n" for first, second, reason in REFUSED]
    return (
        "# Features that are refused together\n\nA run stops before training, with this reason.\n\n"
        "| This | With | Why |\n|---|---|---|\n" + "".join(rows)
    )


def main() -> None:
    pages = {
        "commands": commands(),
        "config": keys.page(ROOT / "conf"),
        "api": names.page(),
        "refused": refused(),
    }
    for name, text in pages.items():
        path, content = ROOT / f"docs/{name}.md", text.replace("\n\n", f"\n\n{MARK}\n\n", 1)
        if "--check" not in sys.argv:
            path.write_text(content, encoding="utf-8")
        elif path.read_text(encoding="utf-8") != content:
            sys.exit(f"{path} is out of date. Run `make reference`.")


if __name__ == "__main__":
    main()
