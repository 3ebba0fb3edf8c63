"""`evenstep upgrade`, on projects that the release before and this one made."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from evenstep.project import base, pin
from evenstep.project.create import project_files
from support.files import put
from support.runs import ROOT, summary
from toys.projects import install

RELEASE = "92a0df0"


@pytest.fixture(autouse=True)
def _a_clone_with_no_remote(monkeypatch):
    monkeypatch.setattr(pin, "_pushed_to", lambda: None)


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
def test_a_project_of_the_last_release_loses_its_engine_keeps_its_edits_and_resumes(cli, refused):
    archive = ["git", "archive", RELEASE, "--output", Path("old.tar").absolute()]
    if subprocess.run(archive, cwd=ROOT, capture_output=True).returncode:
        pytest.skip("needs the git history")
    Path("old").mkdir()
    run("tar", "xf", "old.tar", "-C", "old")
    run(sys.executable, "-m", "evenstep", "new", "birds", "--package=my_birds", path="old/src")
    edits = {
        "src/my_birds/models.py": ("nn.ReLU(", "nn.SiLU("),
        "conf/optimizer/sgd.yaml": ("weight_decay: 5e-4", "weight_decay: 1e-4"),
    }
    for name, change in edits.items():
        edit(name, *change)
    edit("src/evenstep/errors.py", "import difflib", "import difflib  # mine")
    Path("birds/conf/experiment/cifar10.yaml").unlink()
    stop = "import os\nfrom my_birds.tasks import Classification\n\nclass Stops(Classification):\n"
    stop += "    def loss(self, model, batch):\n        if os.path.exists('runs/stop'):\n"
    stop += "            if __import__('torch').is_grad_enabled(): os.kill(os.getpid(), 15)\n"
    put("birds/stops.py", stop + "        return super().loss(model, batch)\n")
    old = {"cwd": "birds", "path": "birds/src"}
    train = sys.executable, "-m", "evenstep", "train", "task._target_=stops.Stops", "debug=smoke"
    run(*train, "hydra.run.dir=runs/whole", **old)
    put("birds/runs/stop", "")
    run(*train, "hydra.run.dir=runs/stopped", status=75, **old)
    Path("birds/runs/stop").unlink()
    assert "is not in git" in refused("upgrade", "birds")
    commit()

    assert "src/evenstep/errors.py" in refused("upgrade", "birds")
    assert not run("git", "status", "--porcelain", cwd="birds")
    assert "from evenstep 0.2.0" in cli("upgrade", "birds", "--drop-engine").out
    assert "+import difflib  # mine" in Path("birds/engine-edits.patch").read_text()
    assert not Path("birds/src/evenstep").exists() and not Path("birds/docs").exists()
    for name, content in project_files("my_birds").items():
        if name in edits:
            assert Path("birds", name).read_text() == content.decode().replace(*edits[name], 1)
        elif name == "conf/experiment/cifar10.yaml":
            assert not Path("birds", name).exists()
        else:
            assert Path("birds", name).read_bytes() == content, name
    python = install(Path("birds").absolute())
    run(python, "-m", "evenstep", "resume", "runs/stopped", cwd="birds")
    whole, resumed = (summary(f"birds/runs/{name}")["best"] for name in ("whole", "stopped"))
    assert resumed == whole

    for name in ("gan", "segmentation", "byol"):  # any recipe may go
        Path(f"birds/conf/experiment/{name}.yaml").unlink()
        Path(f"birds/src/my_birds/{name}.py").unlink()
    assert " skipped" in run(
        python, "-m", "pytest", "-k", "gan or segmentation or byol", cwd="birds"
    )


@pytest.mark.slow
def test_it_refuses_unsaved_work_lists_conflicts_and_goes_on_after_a_kill(cli, refused):
    assert "not made by `evenstep new`" in refused("upgrade", ".")
    cli("new", "birds")
    assert "up to date" in cli("upgrade", "birds").out

    older = project_files("birds")
    older["conf/config.yaml"] = older["conf/config.yaml"].replace(b"seed: 0", b"seed: 1", 1)
    older["conf/gone.yaml"] = older["conf/lr/cosine.yaml"] = b"old\n"
    pyproject = older["pyproject.toml"].decode()
    older["pyproject.toml"] = pyproject.replace("engine/evenstep-", "engine/older-").encode()
    put("birds/pyproject.toml", older["pyproject.toml"])
    edit("pyproject.toml", "timm = [", 'timm = ["einops", ')
    put(f"birds/{base.NAME}", base.packed(older))
    put("birds/conf/gone.yaml", "mine\n"), put("birds/conf/lr/cosine.yaml", "old\n")
    edit("conf/config.yaml", "seed: 0", "seed: 2")
    assert "Commit first" in refused("upgrade", "birds")
    commit()
    printed = cli("upgrade", "birds", status=1).out
    assert "conf/config.yaml: both changed it" in printed and "gone.yaml: you edited it" in printed
    assert re.search(r"seed: 2.*\n=======\nseed: 0", Path("birds/conf/config.yaml").read_text())
    assert Path("birds/conf/gone.yaml").read_text() == "mine\n"

    assert Path("birds/pyproject.toml").read_text() == pyproject.replace(
        "timm = [", 'timm = ["einops", '
    )
    done = run("git", "diff", cwd="birds")
    run("git", "checkout", base.NAME, "conf/lr/cosine.yaml", cwd="birds")  # as a kill leaves it
    put("birds/conf/lr/.cosine.yaml.7.partial", "")
    assert cli("upgrade", "birds", status=1).out == printed
    assert run("git", "diff", cwd="birds") == done and not list(Path().rglob("*.partial"))
