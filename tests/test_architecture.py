"""Imports point one way, and the public surface is what the manual lists."""

import ast
import importlib

import pytest

from support.runs import ROOT

ENGINE = ROOT / "src/evenstep"
# A package may import those in the rows before its own, and the modules at the engine's top.
LAYERS = [
    ["clock"],
    ["samplers"],
    ["sources"],
    ["augment"],
    ["loaders", "tracking"],
    ["training"],
    ["commands"],
]


def imports_of(package):
    for path in (ENGINE / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)


@pytest.mark.parametrize(
    "package", sorted(path.parent.name for path in ENGINE.glob("*/__init__.py"))
)
def test_imports_point_one_way(package):
    level = next(number for number, row in enumerate(LAYERS) if package in row)
    forbidden = {name for row in LAYERS[level:] for name in row} - {package}
    for top, *rest in imports_of(package):
        assert top != "evenstep_lab"
        assert top != "evenstep" or not forbidden & {*rest[:1]}
        assert package == "commands" or top not in ("hydra", "omegaconf")
        assert top not in ("torch", "hydra", "omegaconf") or not any(
            name.startswith("_") for name in rest
        )


@pytest.mark.parametrize("module", ["", ".augment", ".clock", ".loaders", ".samplers", ".sources"])
def test_the_manual_lists_every_public_name(module):
    rows = (ROOT / "docs/library.md").read_text().splitlines()
    (row,) = (line for line in rows if line.startswith(f"| `evenstep{module}` "))
    listed = row.split("|")[2].split("`")[1::2]
    assert sorted(listed) == sorted(importlib.import_module(f"evenstep{module}").__all__)
