"""As a user gets it: built into a wheel, installed elsewhere, and stamped."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from evenstep.project import pin
from evenstep.project.files import SHIPPED
from support.files import class_folders, put
from support.runs import ROOT, read_json, summary
from toys.projects import install
from toys.running import STANDALONE, Process


def run(*command, cwd=None, path=None):
    variables = ["env", f"PYTHONPATH={path}"] if path else []
    done = subprocess.run([*variables, *map(str, command)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files(folder):
    found = (p for p in Path(folder).rglob("*") if p.is_file() and ".git" not in p.parts)
    return {path.relative_to(folder): path.read_bytes() for path in found}


@pytest.mark.parametrize("origin", ["wheel", "git"])
@pytest.mark.slow
def test_an_installed_copy_trains_and_stamps_what_a_clone_stamps(cli, origin):
    pip = (sys.executable, "-m", "pip", "--disable-pip-version-check")
    offline = ("--no-deps", "--no-build-isolation", "--no-index")
    if origin == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir=dist", ROOT)
        (source,) = Path("dist").iterdir()
    else:
        for name in (*SHIPPED, "conf", "src"):
            Path("repo", name).parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(
                ROOT / name, Path("repo", name)
            )
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for command in (["init"], ["add", "."], ["commit", "-m", "all"]):
            run("git", *identity, *command, cwd="repo")
        source = f"git+{Path('repo').absolute().as_uri()}"
    run(*pip, "install", *offline, "--target=site", source)

    site = Path("site").absolute()
    assert str(site) in run(sys.executable, "-c", "import evenstep; print(evenstep)", path=site)
    run(
        site / "bin/evenstep",
        "train",
        "debug=smoke",
        "augment=none",
        "hydra.run.dir=run",
        path=site,
    )
    assert summary("run")["status"] == "finished"
    run(site / "bin/evenstep", "new", "installed/birds", path=site)
    cli("new", "cloned/birds")
    installed, cloned = files("installed/birds"), files("cloned/birds")
    pyproject = installed[Path("pyproject.toml")].decode()
    if origin == "git":
        commit = run("git", "rev-parse", "HEAD", cwd="repo").strip()
        assert f'"evenstep @ {source}@{commit}"' in pyproject
    assert Path("installed/birds/engine").exists() == (origin == "wheel")
    requirements = pyproject.partition("\n[tool.")[0]
    assert '"evenstep[dev] @ ' in requirements
    assert not re.search(r'"evenstep(\[\w+\])?"', requirements)  # which would ask PyPI
    of_the_pin = ("pyproject.toml", "engine", ".evenstep-base.json.xz")
    for name in installed.keys() | cloned.keys():
        assert name.parts[0] in of_the_pin or installed[name] == cloned[name], name


@pytest.mark.slow
def test_a_colleagues_clone_installs_trains_by_its_readme_and_passes_its_tests(
    cli, refused, monkeypatch
):
    monkeypatch.setattr(pin, "_pushed_to", lambda: None)  # whatever this clone's remote is
    cli("new", "first/My Birds")
    assert "not an empty folder" in refused("new", "first/My Birds")
    run("git", "clone", "first/My Birds")
    project = Path("My Birds").absolute()
    assert [path.name for path in (project / "src").iterdir()] == ["my_birds"]
    assert not [
        name for name, content in files(project / "conf").items() if b"evenstep_lab" in content
    ]
    python = install(project)

    blocks = re.findall(r"```(\w+)\n(.*?)```", (project / "README.md").read_text(), re.DOTALL)
    code = dict(blocks)
    models = project / "src/my_birds/models.py"
    put(models, f"{models.read_text()}\n\n{code['python']}")
    put(project / "conf/model/mine.yaml", code["yaml"])
    class_folders(project / "photos")
    photos = f"dataset.root={project / 'photos'}"  # from another directory
    run(python, "-m", *code["sh"].split(), photos, "debug=smoke", "hydra.run.dir=run")
    plan = read_json("run/plan.json")
    assert (plan["model"], plan["world_size"]) == ("Mine", 2)
    assert " passed" in run(python, "-m", "pytest", "-k", "numeric_tasks", cwd=project)
    assert "passed" in run(sys.executable, "-m", "ruff", "check", ".", cwd=project)


@pytest.mark.slow
def test_the_plain_loop_resumes_to_the_bit_and_runs_under_torchrun():
    script = ROOT / "examples/plain_loop.py"
    Path("whole").mkdir()
    run(sys.executable, script, "6batches", cwd="whole")
    run(sys.executable, script, "3batches")
    run(sys.executable, script, "6batches")
    whole, resumed = (torch.load(f"{at}/plain_loop.pt", weights_only=True) for at in ("whole", "."))
    torch.testing.assert_close(resumed["model"], whole["model"], rtol=0, atol=0)
    assert "step 9, " in Process(*STANDALONE, "--nproc-per-node=2", script, "9batches").finish()


@pytest.mark.slow
def test_the_lightning_module_resumes_to_the_bit(monkeypatch):
    pytest.importorskip("lightning")

    def fit(length):
        monkeypatch.setattr(sys, "argv", ["example", length])
        runpy.run_path(str(ROOT / "examples/lightning_module.py"), run_name="__main__")
        return torch.load("lightning_module/last.ckpt", weights_only=True)

    whole = fit("20batches")
    shutil.rmtree("lightning_module")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        steps, cross_entropy = iter(range(15, -1, -1)), torch.nn.functional.cross_entropy
        patch.setattr(
            torch.nn.functional, "cross_entropy", lambda *a: 0 / next(steps) + cross_entropy(*a)
        )
        fit("20batches")
    resumed = fit("20batches")
    assert resumed["global_step"] == 20
    torch.testing.assert_close(resumed["state_dict"], whole["state_dict"], rtol=0, atol=0)


def test_a_commands_help_has_its_flags_and_no_catalogue(cli):
    printed = run(sys.executable, "-m", "evenstep", "fork", "--help")
    assert "--weights-only" in printed and "fashion_sample" not in printed
    assert "fashion_sample" in cli("--help").out


def test_make_passes_over_a_python_that_does_not_fit():
    put("bin/python3", "#!/bin/sh\nexit 1\n")
    Path("bin/python3").chmod(0o755)
    Path("bin/python3.12").symlink_to(sys.executable)
    make = shutil.which("make"), "-nf", ROOT / "Makefile", ".venv/bin/python"
    # An empty environment, since the `make` that runs the tests exports its own variables.
    printed = run("env", "-i", f"PATH={Path('bin').absolute()}", *make)
    assert "python3.12 -m venv" in printed


def test_help_and_completion_import_no_torch():
    code = "import sys, evenstep.commands.main as m; m.main(['--help']); print([*sys.modules])"
    assert "'torch'" not in run(sys.executable, "-c", code)

    def complete(line):
        return run("env", f"COMP_LINE={line}", sys.executable, "-m", "evenstep").split()

    assert complete("evenstep tr") == ["train"]
    assert complete("evenstep train sampler=s") == ["sequential", "shuffle"]
    assert complete("evenstep train schedule.len") == ["schedule.length="]
