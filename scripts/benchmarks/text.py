"""Rows of tokens against litdata, a fine-tune's step against Trainer, and lanes on two ranks."""

import os
import tempfile
import time
import tracemalloc
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO
from typing import Any

import numpy as np
import torch
from measuring import Result, compare, pace, rate, trained

import evenstep
from evenstep.sources import tokens

_ROW, _BATCH = 1024, 64
_QUIET = ["schedule=by_batches", "schedule.validate_every=never", "launch.device=cpu"]
_QUIET += ["schedule.checkpoint_every=never"]


def _documents(count: int) -> list[str]:
    letters = np.random.default_rng(0).integers(97, 123, (count // 10_000, 9_999), np.uint8)
    return [row.tobytes().decode() for row in letters]


def _steps(rows: Any) -> evenstep.Steps:
    return evenstep.Steps(rows, _BATCH, "1e12records")


def rows_of_tokens(rounds: int) -> Result:
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
    from litdata.streaming import Cache

    with tempfile.TemporaryDirectory() as folder:
        os.environ["EVENSTEP_CACHE"] = folder
        for count in (10**8, 10**7):
            documents = _documents(count)
            tokens("bytes", _ROW, documents=documents)
            tracemalloc.start()
            rate(_steps(rows := tokens("bytes", _ROW, documents=documents)), _BATCH, 0.3)
            print(f"{count:,} tokens: {tracemalloc.get_traced_memory()[0] / 2**20:.2f} MiB held")
            tracemalloc.stop()
        cache = Cache(f"{folder}/lit", chunk_size=_ROW * 2000, item_loader=TokensLoader(_ROW))
        for number, row in enumerate(rows.tokens.reshape(-1, 10_000)):
            cache[number] = torch.from_numpy(row.astype(np.int16))
        cache.done(), cache.merge()

        def theirs(workers: int) -> float:
            dataset = StreamingDataset(
                f"{folder}/lit", item_loader=TokensLoader(_ROW), shuffle=True
            )
            loader = StreamingDataLoader(
                dataset, batch_size=_BATCH, num_workers=workers, persistent_workers=workers > 0
            )
            return rate((batch for _ in range(10**6) for batch in loader), _BATCH, 1.5)

        timed = {"evenstep": lambda: rate(_steps(rows), _BATCH, 1.5)}
        timed |= {f"litdata, {n} workers": partial(theirs, n) for n in (0, 1, 2)}
        return compare(
            "Shuffled rows of 1,024 tokens (rows a second)", timed, "litdata, 0 workers", rounds
        )


def against_trainer(rounds: int) -> Result:
    import transformers

    steps = 150
    own = [
        "dataset=python_prose",
        "dataset.context=32",
        "dataset.val=null",
        "batch_size=4",
        *_QUIET,
    ]
    own += ["model=huggingface", "model.name=gpt2", "model.pretrained=false", "task=causal_lm"]
    own += ["+model.config={n_embd:32,n_layer:1,n_head:2,vocab_size:257}", "optimizer=adamw"]
    own += ["clip_grad_norm=1", f"schedule.length={steps}batches", "+optimizer.fused=true"]

    def theirs() -> float:
        built, times = evenstep.build(*own), []
        data = [built.train[n] | {"labels": built.train[n]["input_ids"]} for n in range(4 * steps)]

        class Clock(transformers.TrainerCallback):
            def on_step_end(self, *_arguments: Any, **_options: Any) -> None:
                times.append(time.perf_counter())

        options = {"per_device_train_batch_size": 4, "max_steps": steps, "logging_steps": 20}
        options |= {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True}
        with (
            tempfile.TemporaryDirectory() as out,
            redirect_stdout(None),
            redirect_stderr(StringIO()),
        ):
            arguments = transformers.TrainingArguments(out, **options)
            transformers.Trainer(
                built.model, arguments, train_dataset=data, callbacks=[Clock()]
            ).train()
        return 1e3 * (times[-1] - times[steps // 5]) / (steps - 1 - steps // 5)

    timed = {"evenstep": lambda: 4e3 / pace(trained(*own)), "Trainer": theirs}
    return compare("A step of a tiny GPT-2, both with fused AdamW (ms)", timed, "Trainer", rounds)


def _slow_map(row: dict[str, Any]) -> dict[str, Any]:
    ends = time.thread_time() + 0.004
    while time.thread_time() < ends:
        pass
    return {"x": torch.ones(16), "y": row["n"] % 4}


def mapped_stream(split: str) -> Any:
    import datasets

    return datasets.Dataset.from_dict({"n": range(10**4)}).to_iterable_dataset(8).map(_slow_map)


def collate(rows: list[dict[str, Any]]) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.stack([row["x"] for row in rows]), torch.tensor([row["y"] for row in rows])


def lanes(rounds: int) -> Result:
    own = [
        "dataset.train._target_=text.mapped_stream",
        "dataset.test=null",
        "augment=none",
        *_QUIET,
    ]
    own += ["+dataset.collate._target_=text.collate", "model._target_=stepping.one_layer_model"]
    own += ["model.channels=1", "model.num_classes=4", "batch_size=64", "loader.workers=1"]
    own += ["schedule.length=30batches", "schedule.log_every=3batches", "sampler.buffer=64"]
    timed = {
        f"{ranks} rank(s), lanes={count}": lambda r=ranks, c=count: pace(
            trained(*own, f"launch.nproc={r}", f"dataset.lanes={c}")
        )
        for ranks, count in ((2, 4), (1, 4), (2, "null"))
    }
    return compare(
        "A stream that its map bounds (records a second)", timed, "1 rank(s), lanes=4", rounds
    )
