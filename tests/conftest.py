import gc
import os
import tempfile

import pytest

# The tests run side by side, and their models are too small for threads to help.
os.environ["OMP_NUM_THREADS"] = "1"
# Libraries read these when a test's module imports them, which is before any fixture runs.
_HOME = tempfile.TemporaryDirectory()
os.environ |= {"HF_HOME": _HOME.name, "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"


@pytest.fixture(autouse=True, scope="session")
def _offline_with_a_cache_of_its_own(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    os.environ["EVENSTEP_CACHE"] = str(home / "cache")
    os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    os.environ |= {f"WANDB_{kind}_DIR": str(home / "wandb") for kind in ("CONFIG", "CACHE", "DATA")}
    for name in [*(each for each in os.environ if each.startswith("AWS_")), "HYDRA_FULL_ERROR"]:
        os.environ.pop(name, None)
    os.environ |= dict.fromkeys(
        ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), str(home / "no")
    )
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns what it printed."""
    from evenstep.commands.main import main

    def run(*arguments, status=0):
        capsys.readouterr()
        returned = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert returned in (status if isinstance(status, tuple) else [status]), (
            printed.out + printed.err
        )
        return printed

    return run


@pytest.fixture
def refused(cli):
    """Runs a command that must fail without a traceback, and returns its message."""

    def run(*arguments):
        message = cli(*arguments, status=1).err
        assert "Error: " in message and "Traceback" not in message, message
        return message

    return run


@pytest.fixture
def interrupted(cli, monkeypatch):
    """Runs a command whose task, one of `toys.own.Stoppable`, gets a SIGTERM at that step."""

    def run(step, *arguments):
        with monkeypatch.context() as patch:
            patch.setenv("TOY_STOP", str(step))
            return cli(*arguments, status=75)

    return run


def pytest_collection_finish():
    gc.freeze()  # spares each later collection a walk through all that is imported
