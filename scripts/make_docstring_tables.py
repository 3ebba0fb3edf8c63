"""Writes small tables for the text recipes, from the functions of Python's own library.

The task is to say in a line what a function does. The answer is the first line of its docstring,
and a rejected answer is another function's. The functions of every fifth file are for validation.
"""

import argparse
import ast
import json
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path


def functions(split: str) -> Iterator[tuple[str, str, str]]:
    """The name, the code without its docstring, and that one's first line, of short functions."""
    for number, path in enumerate(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                node.body, line = node.body[1:], text.partition("\n")[0]
                is_short = node.body and len(code := ast.unparse(node)) < 200
                if is_short and line.endswith(".") and (number % 5 == 0) == (split == "val"):
                    yield node.name, code, line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for split, most in {"train": 400, "val": 100}.items():
        examples = list(
            {line: (name, code, line) for name, code, line in functions(split)}.values()
        )
        random.Random(0).shuffle(examples)
        tables: dict[str, list[object]] = {"chats": [], "pairs": [], "texts": []}
        for number, (name, code, line) in enumerate(examples[:most]):
            asked = [{"role": "user", "content": f"Say in one line what this does.\n{code}"}]
            chosen, rejected = (
                [{"role": "assistant", "content": text}] for text in (line, examples[number - 1][2])
            )
            tables["chats"].append({"messages": asked + chosen})
            tables["pairs"].append({"prompt": asked, "chosen": chosen, "rejected": rejected})
            tables["texts"].append({"text": line, "target": name.strip("_")})
        for kind, rows in tables.items():
            (folder / kind).mkdir(parents=True, exist_ok=True)
            (folder / kind / f"{split}.jsonl").write_text(
                "".join(json.dumps(row) + "\n" for row in rows)
            )


if __name__ == "__main__":
    main()
