"""Checks the GPU paths, and times two ResNets against a loop written by hand: `make gpu-check`.

It uses every GPU that it finds and no network, and writes one report. With fewer than two, ranks
share the device through gloo. On a CPU it runs at a tiny size.
"""

import argparse
import json
import math
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import feature_pairs
import gpu_parts
import torch

from evenstep.commands.main import main as evenstep

ON_GPU = torch.cuda.is_available()
STEPS = 60 if ON_GPU else 4
SHORT = [f"schedule.length={STEPS}batches", "schedule.log_every=2batches"]
SHORT += [] if ON_GPU else ["model.width=4"]
EXACT = ["exact=true", "model.dropout=0.2", "clip_grad_norm=1"]
PHOTOS = [
    "dataset=image_folder",
    "dataset.root=photos",
    "dataset.val_fraction=0.2",
    "augment.size=32",
]
SHARING = ["launch.nproc=2", "launch.backend=gloo"]
GPUS = torch.cuda.device_count()
RANKS = max(GPUS, 2)
MANY = [f"launch.nproc={GPUS}"] if GPUS > 1 else SHARING
FSDP = [*MANY, "parallel=fsdp", "parallel.min_block_size=100"]
BY_KEYWORD = ["model._target_=gpu_parts.ByKeyword", "parallel.blocks=Noisy", "deterministic=true"]
SIMCLR = ["experiment=simclr", "micro_batch_size=16", "schedule.validate_first=false"]
_ANYWAY = "GPU_CHECK_ANYWAY"


class Skipped(Exception):
    pass


def train(run: str, *overrides: str, status: int = 0) -> dict[str, Any]:
    """The run's summary, with its rows under `rows`."""
    returned = evenstep(["train", "launch.nproc=1", *overrides, f"hydra.run.dir={run}"])
    if returned != status:
        raise AssertionError(f"train {' '.join(overrides)} exited {returned}")
    rows = list(map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()))
    return json.loads(Path(run, "summary.json").read_text()) | {"rows": rows}


def callback(name: str) -> str:
    return f"+callbacks.{name}._target_=gpu_parts.{name}"


def needs_gpus(count: int, can_pretend: bool = False) -> None:
    if count > GPUS and not (can_pretend and _ANYWAY in os.environ):
        raise Skipped(f"it needs {count} GPU(s)")


def on_gpus(count: int, check: Callable[..., str], *arguments: Any) -> str:
    needs_gpus(count)
    return check(*arguments)


def pair(row: feature_pairs.Row) -> str:
    needs_gpus(2, can_pretend=True)
    many = [*feature_pairs.overrides(row, "many", RANKS), *MANY]
    if feature_pairs.is_refused(row):
        assert evenstep(["train", *many]) == 1
        return "refused"
    if row["resume"]:
        train("many", *many, status=75)
    train("many", *many)
    train("one", *feature_pairs.overrides(row, "one", RANKS, is_reference=True))
    feature_pairs.compare(row, Path("many"), Path("one"))
    return ", ".join(k if v is True else v for k, v in row.items() if v) + ": one rank's result"


def two_nodes() -> str:
    """Two agents with half of the GPUs each. A rank of the second is killed."""
    needs_gpus(2, can_pretend=True)
    own = [
        *SHORT,
        "deterministic=true",
        f"schedule.checkpoint_every={STEPS // 4}batches",
        *MANY[1:],
    ]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        head = f"127.0.0.1:{probe.getsockname()[1]}"
    here, each = Path(__file__).parent, RANKS // 2
    variables = {"NODES": "2", "HEAD": head, "RANKS_PER_NODE": str(each), "MAX_RESTARTS": "1"}
    variables |= {"PYTHON": sys.executable, "PYTHONPATH": str(here), "PET_LOCAL_ADDR": "127.0.0.1"}
    command = [here / "torchrun.sh", *own, callback("KillOnce"), "hydra.run.dir=nodes"]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(GPUS)))).split(",")
    agents = []
    for node in range(2):
        gpus = {"CUDA_VISIBLE_DEVICES": ",".join(visible[node * each :][:each])} if GPUS > 1 else {}
        agents.append(subprocess.Popen(command, env=os.environ | variables | gpus))
    assert [agent.wait() for agent in agents] == [0, 0] and Path("killed").exists()
    found = json.loads(Path("nodes/summary.json").read_text())["weights_hash"]
    assert found == train("whole", *own, f"launch.nproc={2 * each}")["weights_hash"]
    return "the unbroken run's hash"


def fails(expected: str, *overrides: str) -> str:
    assert evenstep(["train", "launch.nproc=1", *SHORT, *overrides, "hydra.run.dir=run"]) == 1
    error = json.loads(Path("run/summary.json").read_text())["error"]
    assert expected in error, error
    return error.partition("\n")[0]


def learns(*overrides: str) -> str:
    if "loader=dali" in overrides and not (find_spec("nvidia") and find_spec("nvidia.dali")):
        raise Skipped("DALI is not installed")
    gpu_parts.write_photos(Path("photos"))
    first, *_, last = (
        row["train/loss"] for row in train("run", *SHORT, *overrides)["rows"] if "train/loss" in row
    )
    assert last < (0.8 * first if ON_GPU else 10), f"the loss went from {first} to {last}"
    state = torch.load("run/checkpoints/last.pt", weights_only=True)
    assert all(each.is_cpu for each in state["model"].values())
    return f"loss {first:.3f} to {last:.3f}"


def agree(*runs: list[str]) -> str:
    hashes = [train(f"run{n}", *SHORT, *each)["weights_hash"] for n, each in enumerate(runs)]
    assert len(set(hashes)) == 1, hashes
    return f"one hash, {hashes[0]}"


def one_step_agrees(*runs: list[str]) -> str:
    own = [*SHORT, "schedule.length=1batch", "lr=constant", "lr.warmup=null"]
    norms = [
        train(f"run{n}", *own, *each)["rows"][-1]["train/grad_norm"] for n, each in enumerate(runs)
    ]
    assert math.isclose(*norms, rel_tol=2e-3), norms  # cuDNN's convolutions use TF32
    return f"gradient norms of {norms[0]:.5g} and {norms[1]:.5g}"


def resumes(*overrides: str) -> str:
    own = [*SHORT, *overrides, "deterministic=true", callback("StopOnce")]
    train("broken", *own, status=75)
    hashes = train("broken", *own)["weights_hash"], train("whole", *own)["weights_hash"]
    assert hashes[0] == hashes[1], hashes
    if "parallel=fsdp" in overrides:
        return "the unbroken run's hash"
    assert evenstep(["replay", "whole", "--tolerance=0"]) == 0
    return "the unbroken run's hash, and replay agrees"


def never_waits(*overrides: str) -> str:
    if not ON_GPU:
        raise Skipped("a CPU has nothing to wait for")
    gpu_parts.write_photos(Path("photos"))
    quiet = [f"schedule.{event}_every=never" for event in ("log", "validate", "checkpoint")]
    train("run", *SHORT, *quiet, *overrides, callback("NoWaiting"))
    return "no step waited for the GPU"


def default_run() -> str:
    started = time.perf_counter()
    accuracy = train("run", *([] if ON_GPU else SHORT))["last"]["val/accuracy"]
    assert accuracy > (0.86 if ON_GPU else 0), accuracy
    return f"accuracy {accuracy:.3f} in {time.perf_counter() - started:.0f} s"


def speed(name: str) -> str:
    side, batch, steps, rounds = (224, 256, 50, 3) if ON_GPU else (32, 2, 5, 1)
    overrides = [
        "model=torchvision",
        f"model.name={name}",
        "model.num_classes=1000",
        "loader=memory",
    ]
    overrides += ["augment=normalize", "dataset.mean=null", "dataset.std=null", "dataset.test=null"]
    overrides += ["dataset.train._target_=gpu_parts.noise", f"+dataset.train.side={side}"]
    overrides += [f"batch_size={batch}", f"schedule.length={steps}batches", "optimizer.lr=0.001"]
    overrides += ["schedule.log_every=20%", "schedule.checkpoint_every=never"]
    overrides += ["cudnn_benchmark=true", "channels_last=true", *["precision=bf16"] * ON_GPU]
    ours, theirs = [], []
    for number in range(rounds):
        theirs.append(gpu_parts.by_hand(name, side, batch, steps))
        rates = [row["perf/records_per_s"] for row in train(f"run{number}", *overrides)["rows"]]
        ours.append(statistics.harmonic_mean(rates[1:]))
    ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
    rates_text = f"{statistics.median(ours):,.0f} against {statistics.median(theirs):,.0f} images/s"
    return f"{ratio:.3f}x the loop by hand ({rates_text}; the target is 0.97x)"


def chunked_loss() -> str:
    """Under bf16, against the whole logits in fp32."""
    if find_spec("transformers") is None:
        raise Skipped("transformers is not installed")
    sizes = "+model.config={n_embd:32,n_layer:1,n_head:1,vocab_size:50000}"
    own = [
        "model=huggingface",
        "model.name=gpt2",
        "model.pretrained=false",
        sizes,
        "task=causal_lm",
    ]
    own += ["dataset=python_prose", "dataset.val=null", "batch_size=4", "schedule.length=1batch"]
    whole = train("whole", *own, "micro_batch_size=1")["rows"][-1]
    chunked = train("chunked", *own, *["precision=bf16"] * ON_GPU)["rows"][-1]
    for name in ("train/loss", "train/grad_norm"):
        assert abs(chunked[name] / whole[name] - 1) < 0.05, (chunked, whole)
    return f"the loss and the gradient's norm agree, and perf/mfu is {chunked.get('perf/mfu')}"


def compiles(*overrides: str) -> str:
    if not ON_GPU:  # generating code for a CPU takes minutes, and shows nothing of a GPU's
        torch.compile = partial(torch.compile, backend="aot_eager")
    return learns("compile=true", *overrides)


CHECKS: dict[str, Callable[[], str]] = {
    "compile": compiles,
    "the default run": default_run,
    "nccl on one rank": partial(learns, "launch.max_restarts=1"),
    "CUDA graphs and accumulation": partial(
        on_gpus, 1, compiles, "compile_mode=reduce-overhead", "micro_batch_size=16"
    ),
    "DDP": partial(learns, *MANY, "precision=fp16"),
    "FSDP, SGD and test_at_end": partial(resumes, *FSDP, "ema_decay=0.9", "test_at_end=true"),
    "FSDP's saves keep off GPU 0": partial(on_gpus, 2, learns, *FSDP, callback("OwnGpuOnly")),
    "BatchNorm over all ranks": partial(one_step_agrees, [], MANY),
    "batch_loss on all ranks": partial(one_step_agrees, SIMCLR, [*SIMCLR, *MANY]),
    "two nodes and a kill": two_nodes,
    "a stuck rank is named": partial(
        on_gpus, 2, fails, "rank 1 made", *MANY, callback("Stuck"), "launch.stall_limit=60seconds"
    ),
    "a collective times out": partial(
        *(on_gpus, 2, fails, "launch.collective_timeout", *FSDP, callback("Stuck")),
        "launch.collective_timeout=60seconds",
    ),
    **{f"pairs {n + 1}": partial(pair, row) for n, row in enumerate(feature_pairs.rows())},
    "dropout in a recomputed block": partial(
        agree, BY_KEYWORD, [*BY_KEYWORD, "parallel.activation_checkpointing=true"]
    ),
    "exact on 1 rank and on all": partial(agree, EXACT, [*EXACT, *MANY]),
    "exact with FSDP": partial(agree, [*EXACT, *FSDP, "launch.nproc=1"], [*EXACT, *FSDP]),
    "exact with compile": partial(
        on_gpus, 1, agree, [*EXACT, "compile=true"], [*EXACT, "compile=true", *MANY]
    ),
    "exact segmentation": partial(
        on_gpus,
        1,
        agree,
        *[["experiment=segmentation", *SHORT, "exact=true", "micro_batch_size=4"]] * 2,
    ),
    "exact, out of memory": partial(
        on_gpus, 1, fails, "ran out of memory", *EXACT, "task._target_=gpu_parts.Greedy"
    ),
    "exact on 1 and 3 ranks, bf16": partial(
        agree, [*EXACT, "precision=bf16"], [*EXACT, "precision=bf16", *SHARING, "launch.nproc=3"]
    ),
    "the loss in chunks": chunked_loss,
    "resume": partial(resumes, "model.dropout=0.2", "ema_decay=0.9"),
    "resume, fp16 and AdamW": partial(resumes, "precision=fp16", "optimizer=adamw"),
    "bf16, TF32": partial(learns, "precision=bf16", "augment=cutout", "tf32=true"),
    "fp16, clipping, EMA": partial(learns, "precision=fp16", "clip_grad_norm=1", "ema_decay=0.9"),
    **{
        f"loader={name}": partial(learns, *PHOTOS, f"loader={name}", "loader.workers=2")
        for name in ("threads", "workers", "dali")
    },
    "loaders on arrays": partial(
        agree,
        *([f"loader={n}", "augment=none", "deterministic=true"] for n in ("memory", "workers")),
    ),
    "no waiting, fp16": partial(never_waits, "precision=fp16", "clip_grad_norm=1", "ema_decay=0.9"),
    "no waiting, exact": partial(never_waits, *EXACT),
    "no waiting, CutMix": partial(
        never_waits, "augment=cutmix", "loader=workers", "loader.workers=0"
    ),
    "no waiting, photos": partial(never_waits, *PHOTOS),
}
TIMINGS = {name: partial(speed, name) for name in ("resnet18", "resnet50")}


def run_check(name: str) -> tuple[str, str]:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # what the runs and their ranks print
    multiprocessing.set_start_method(None, force=True)  # as in a user's own process
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            found = "passed", (CHECKS | TIMINGS)[name]()
        except Skipped as reason:
            found = "skipped", str(reason)
        except Exception as error:
            traceback.print_exc()
            found = "FAILED", repr(error)
        os.chdir(Path.home())
    print(f"{found[0]:8}{name}: {found[1]}", file=sys.stderr, flush=True)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the checks whose names hold one of these")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--anyway", action="store_true", help="run the pairs and the two nodes too")
    options, started = parser.parse_args(), time.perf_counter()
    os.environ |= {_ANYWAY: "1"} if options.anyway else {}
    # The checks are small, and run side by side. Each timing then has the GPU to itself.
    side_by_side = max(1, min(12, len(os.sched_getaffinity(0)) * 3 // 4) // max(GPUS, 1))
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    results = {}
    for group, count in ((CHECKS, side_by_side), (TIMINGS, 1)):
        names = [n for n in group if not options.names or any(each in n for each in options.names)]
        with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
            results |= dict(zip(names, pool.map(run_check, names), strict=True))
    device = f"{GPUS} x {torch.cuda.get_device_name()}" if ON_GPU else "a CPU, at a tiny size"
    took = time.perf_counter() - started
    lines = [f"# GPU check\n\nOn {device}, with torch {torch.__version__}, in {took:.0f} s.\n"]
    lines += ["| Check | Result | Found |", "|---|---|---|"]
    lines += [f"| {name} | {result} | {found} |" for name, (result, found) in results.items()]
    options.out.write_text("\n".join(lines) + "\n")
    print(f"The report is in {options.out}")
    return int(not results or any(result == "FAILED" for result, _ in results.values()))


if __name__ == "__main__":
    sys.exit(main())
