"""`evenstep upgrade`, on projects that the first release and this one made."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from evenstep.project import base
from evenstep.project.create import project_files
from support.files import put
from support.runs import ROOT, summary

FIRST_RELEASE = "5c1b97d"


def run(*command, cwd=".", path="", status=0):
    variables = os.environ | {"PYTHONPATH": str(Path(path).absolute())}
    done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def commit():
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], ["commit", "-m", "all"]):
        run("git", *identity, *command, cwd="birds")


def edit(name, old, new):
    text = Path("birds", name).read_text()
    assert old in text
    put(f"birds/{name}", text.replace(old, new, 1))


@pytest.mark.slow
def test_a_project_of_the_first_release_keeps_its_edits_passes_its_tests_and_resumes(cli):
    archive = ["git", "archive", FIRST_RELEASE, "--output", Path("old.tar").absolute()]
    if subprocess.run(archive, cwd=ROOT, capture_output=True).returncode:
        pytest.skip("needs the git history")
    Path("old").mkdir()
    run("tar", "xf", "old.tar", "-C", "old")
    run(sys.executable, "-m", "evenstep", "new", "birds", "--package=my_birds", path="old/src")
    edits = {
        "src/my_birds/models.py": ("nn.ReLU(", "nn.SiLU("),
        "conf/optimizer/sgd.yaml": ("momentum: 0.9", "momentum: 0.8"),
        "src/evenstep/errors.py": (
            "get_close_matches(name, choices):",
            "get_close_matches(name, choices):  # mine",
        ),
    }
    for name, change in edits.items():
        edit(name, *change)
    for name in ("conf/experiment/cifar10.yaml", "docs/moving.md"):
        Path("birds", name).unlink()
    stop = "import os\nfrom my_birds.tasks import Classification\n\nclass Stops(Classification):\n"
    stop += "    def loss(self, model, batch):\n        if os.path.exists('runs/stop'):\n"
    stop += "            os.kill(os.getpid(), 15)\n        return super().loss(model, batch)\n"
    put("birds/stops.py", stop)
    own = {"cwd": "birds", "path": "birds/src"}
    train = sys.executable, "-m", "evenstep", "train", "task._target_=stops.Stops", "debug=smoke"
    run(*train, "hydra.run.dir=runs/whole", **own)
    put("birds/runs/stop", "")
    run(*train, "hydra.run.dir=runs/stopped", status=75, **own)
    Path("birds/runs/stop").unlink()
    commit()

    assert "from evenstep 0.1.0" in cli("upgrade", "birds").out
    for name, content in project_files("my_birds").items():
        if name in edits:
            assert Path("birds", name).read_text() == content.decode().replace(*edits[name], 1)
        elif name.endswith(("cifar10.yaml", "moving.md")) and "dataset" not in name:
            assert not Path("birds", name).exists()
        else:
            assert Path("birds", name).read_bytes() == content, name
    assert not Path("birds/src/evenstep/commands/running").exists()
    run(sys.executable, "-m", "evenstep", "resume", "runs/stopped", **own)
    whole, resumed = (summary(f"birds/runs/{name}")["best"] for name in ("whole", "stopped"))
    assert resumed == whole

    for name in ("gan", "segmentation", "byol"):  # any recipe may go
        Path(f"birds/conf/experiment/{name}.yaml").unlink()
        Path(f"birds/src/my_birds/{name}.py").unlink()
    quick = "-m", "not slow", "--ignore=tests/lab/test_huggingface.py"
    assert " passed" in run(sys.executable, "-m", "pytest", *quick, **own)


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
def test_it_refuses_unsaved_work_and_lists_conflicts(cli, refused):
    assert "not made by `evenstep new`" in refused("upgrade", ".")
    cli("new", "birds")
    assert "is not in git" in refused("upgrade", "birds")
    commit()
    assert "up to date" in cli("upgrade", "birds").out

    older = project_files("birds")
    older["conf/config.yaml"] = older["conf/config.yaml"].replace(b"seed: 0", b"seed: 1", 1)
    older["docs/gone.md"] = b"old\n"
    put(f"birds/{base.NAME}", base.packed(older))
    put("birds/docs/gone.md", "mine\n")
    edit("conf/config.yaml", "seed: 0", "seed: 2")
    assert "Commit first" in refused("upgrade", "birds")
    commit()
    printed = cli("upgrade", "birds", status=1).out
    assert "conf/config.yaml: both changed it" in printed and "gone.md: you edited it" in printed
    assert "seed: 2\n=======\nseed: 0" in Path("birds/conf/config.yaml").read_text()
    assert Path("birds/docs/gone.md").read_text() == "mine\n"
