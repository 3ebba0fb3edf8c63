"""The manual's reference is complete."""

import importlib
import inspect
import re
import subprocess
import sys
from typing import Protocol

import pytest

from evenstep.config.instantiate import target_of
from support.configs import config_keys
from support.public import PUBLIC
from support.runs import ROOT

CONFIGS = [ROOT / "conf/config.yaml", *sorted(ROOT.glob("conf/*/*.yaml"))]
TARGETS = {name for path in CONFIGS for name in re.findall(r"_target_: ([\w.]+)", path.read_text())}
# Under these, the keys are the arguments of whatever is named there, or the user's own names.
OPEN = ("dataset.train", "dataset.val", "dataset.test", "dataset.collate", "augment.base")
OPEN += ("search.space",)
# An experiment may give these nodes inline. Its docstrings then explain the keys.
INLINE = ("model.", "task.", "dataset.", "callbacks.", "optimizers.", "param_groups.lr_scale.")
INLINE += ("sampler.shares.",)


def assert_documents_its_arguments(thing):
    assert thing.__doc__ and not thing.__doc__.startswith(f"{thing.__name__}("), thing
    is_protocol = isinstance(thing, type) and Protocol in thing.__bases__
    if is_protocol or (isinstance(thing, type) and issubclass(thing, Exception)):
        return
    for name in inspect.signature(thing).parameters:
        assert re.search(rf"\b{name}\b", thing.__doc__), (thing, name)


def test_every_config_key_is_listed():
    page = (ROOT / "docs/config.md").read_text()
    keys = {
        key
        for path in CONFIGS
        for key in config_keys(path)
        if path.parent.name != "local"
        and not (path.parent.name == "experiment" and key.startswith(INLINE))
    }
    keys = {next((each for each in OPEN if key.startswith(f"{each}.")), key) for key in keys}
    assert not [key for key in keys if f"`{key}`" not in page and key != "augment.base"]


def test_every_exported_name_is_listed():
    for path in (ROOT / "src/evenstep").rglob("*.py"):
        if "__all__" in path.read_text():
            parts = path.relative_to(ROOT / "src").with_suffix("").parts
            module = ".".join(parts).removesuffix(".__init__")
            assert sorted(PUBLIC[module]) == sorted(importlib.import_module(module).__all__)


@pytest.mark.parametrize("module", PUBLIC)
def test_every_public_name_has_a_docstring_with_its_arguments(module):
    for name in PUBLIC[module]:
        assert_documents_its_arguments(getattr(importlib.import_module(module), name))


def test_every_target_in_conf_is_public_or_the_labs_and_documented():
    for target in TARGETS:
        module, _, name = target.rpartition(".")
        if module.startswith("evenstep"):
            assert module.startswith("evenstep_lab") or name in PUBLIC[module]
            assert_documents_its_arguments(target_of({"_target_": target}, target))


@pytest.mark.slow
def test_the_reference_pages_are_what_their_sources_give():
    script = [sys.executable, ROOT / "scripts/make_reference.py", "--check"]
    done = subprocess.run(script, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_help_has_room_between_each_name_and_its_description(cli):
    lines = cli("--help").out.splitlines()
    listed = [line for line in lines if re.match(r"  \w", line)]
    assert len(listed) > 100 and all(re.match(r"  [\w-]+  +\S", line) for line in listed)
