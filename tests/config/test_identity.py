import pytest

from evenstep.config import identity
from evenstep.config.instantiate import target_of
from evenstep.config.trees import flatten

OLD = {"seed": 0, "launch": {"nproc": None}, "dataset": {"train": {"_target_": "a.B"}}}


def digest(config):
    return identity.job_digest(config, flatten(config).__getitem__)


def differences(old, new):
    return identity.differences(old, new, {}, {})


@pytest.fixture
def _added(monkeypatch):
    monkeypatch.setattr(
        identity, "NEUTRAL", {"tf32": False, "launch.x": 5, "dataset.*.rule": "old"}
    )


@pytest.mark.usefixtures("_added")
def test_an_added_key_counts_only_when_it_is_not_neutral():
    neutral = OLD | {"tf32": False, "dataset": {"train": {"_target_": "a.B", "rule": "old"}}}
    assert digest(neutral) == digest(OLD) != digest(neutral | {"tf32": True})
    assert differences(OLD, neutral) == {}
    assert differences(OLD, neutral | {"tf32": True}) == {"tf32": (False, True)}


@pytest.mark.usefixtures("_added")
def test_a_saved_config_gets_the_neutral_value_and_not_the_new_default():
    filled = identity.with_added_keys(OLD, {"tf32": True, "launch": {"nproc": 8, "x": 9}})
    assert filled == OLD | {"tf32": False, "launch": {"nproc": None, "x": 5}}


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [(None, [], True), (None, 0, False), (False, None, False), (1, 1.0, True)],
)
def test_null_and_empty_are_alike_but_zero_is_a_value(old, new, same):
    assert (differences({"key": old}, {"key": new}) == {}) == same


def test_a_module_that_a_function_of_its_name_hides_is_found():
    from torchvision.models import AlexNet

    assert target_of({"_target_": "torchvision.models.alexnet.AlexNet"}, "model") is AlexNet
