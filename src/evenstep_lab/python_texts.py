"""Texts that every Python has, so that the text recipes need no download of data."""

import ast
import sysconfig
from pathlib import Path
from typing import Literal


def python_texts(kind: Literal["prose", "code"], split: Literal["train", "val"]) -> list[str]:
    """Paragraphs of Python's help pages, or functions of its library. Every tenth is for `val`.

    Args:
        kind: `prose` or `code`.
        split: `train` or `val`.
    """
    if kind == "prose":
        from pydoc_data.topics import topics

        texts = [part for page in topics.values() for part in page.split("\n\n") if len(part) > 80]
    else:
        texts = []
        for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-h]*.py")):
            nodes = ast.walk(ast.parse(path.read_bytes()))
            texts += [ast.unparse(each) for each in nodes if isinstance(each, ast.FunctionDef)]
    unique = dict.fromkeys(texts)  # the help pages repeat each other
    return [text for number, text in enumerate(unique) if (number % 10 == 0) == (split == "val")]
