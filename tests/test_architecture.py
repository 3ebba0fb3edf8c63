"""Imports point down, and the lab uses only the public surface."""

import ast
import graphlib

import pytest

from support.public import PUBLIC
from support.runs import ROOT

ENGINE = ROOT / "src/evenstep"
# From the bottom up. A package may import those in the rows before its own.
LAYERS = [
    [
        "errors",
        "environment",
        "imports",
        "rng",
        "signals",
        "names",
        "attributes",
        "containers",
        "spreadsheets",
        "thread_pools",
        "dtensors",
        "cache",
        "user_code",
    ],
    ["refusals", "interfaces", "storage", "serialization", "secret_values"],
    ["clock", "modules", "stores"],
    ["samplers"],
    ["distributed"],
    ["sources"],
    ["augment"],
    ["tracking"],
    ["migrate"],
    ["checkpoints", "loaders", "reports"],
    ["training"],
    ["callbacks", "config"],
    ["checks", "project"],
    ["runs"],
    ["tools"],
    ["launch"],
    ["sweeps"],
    ["commands"],
]
PACKAGES = sorted(p.stem for p in ENGINE.iterdir() if p.stem[0] != "_" and p.suffix in ("", ".py"))


def imports_of(path):
    """(module, name) pairs, from inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ((node.module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)


def files_of(package):
    return [*(ENGINE / package).rglob("*.py"), *ENGINE.glob(f"{package}.py")]


def test_every_package_has_a_layer():
    assert sorted(name for row in LAYERS for name in row) == PACKAGES


@pytest.mark.parametrize("package", PACKAGES)
def test_imports_point_down(package):
    level = next(number for number, row in enumerate(LAYERS) if package in row)
    forbidden = {name for row in LAYERS[level:] for name in row} - {package}
    for path in files_of(package):
        for module, name in imports_of(path):
            top, *rest = f"{module}.{name}".split(".")
            assert top != "evenstep_lab", path
            assert top != "evenstep" or rest[0] not in forbidden, (path, module)
            assert package == "config" or top not in ("hydra", "omegaconf"), path
            is_private = any(each.startswith("_") for each in rest)
            assert top not in ("torch", "hydra", "omegaconf") or not is_private, (path, module)


def test_no_modules_import_each_other():
    def dotted(path):
        return ".".join(path.relative_to(ENGINE.parent).with_suffix("").parts)

    graph = {
        dotted(path): {each for m, name in imports_of(path) for each in (m, f"{m}.{name}")}
        for path in ENGINE.rglob("*.py")
    }
    assert list(graphlib.TopologicalSorter(graph).static_order())  # raises on a cycle


def test_the_lab_and_the_examples_import_only_public_names():
    for path in [*ROOT.glob("src/evenstep_lab/*.py"), *ROOT.glob("examples/*.py")]:
        for module, name in imports_of(path):
            if module.split(".")[0] == "evenstep":
                assert name in PUBLIC.get(module, ()), (path, module, name)
