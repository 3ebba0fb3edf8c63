"""A language model's step against Hugging Face's Trainer and TRL, and loading one into shards."""

import json
import multiprocessing
import random
import re
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measuring import Result, compare, trained

_STEPS, _ROWS, _CONTEXT = 4, 4, 1024
_OURS = ["model=huggingface", "task=causal_lm", "optimizer=adamw", "+optimizer.fused=true"]
_OURS += ["clip_grad_norm=1", "schedule=by_batches", f"schedule.length={_STEPS}batches"]
_OURS += ["launch.device=cpu", "loader.workers=0", "+callbacks.watch._target_=language.Watch"]
_OURS += [f"batch_size={_ROWS}", f"dataset.context={_CONTEXT}", "accept=[sums]"]
_THEIRS = {"per_device_train_batch_size": _ROWS, "max_steps": _STEPS, "use_cpu": True}
_THEIRS |= {"save_strategy": "no", "disable_tqdm": True, "report_to": "none"}
_CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


class Watch:
    """The time of each step after the first, and the peak of memory over those."""

    times: tuple[float, ...] = ()
    peak = 0.0

    def after_step(self, _context: Any) -> None:
        if not Watch.times:
            Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
        Watch.times += (time.perf_counter(),)
        Watch.peak = _megabytes("VmHWM")


def _measured(train: Callable[[], object]) -> tuple[float, float]:
    from transformers import LlamaForCausalLM, Trainer  # noqa: F401

    before = _megabytes("VmRSS")
    with redirect_stdout(None):
        train()
    return statistics.median(np.diff(Watch.times)), Watch.peak - before


def _time_and_memory(title: str, contenders: dict[str, Any], peer: str, rounds: int) -> Result:
    """Each run has a process of its own."""
    peaks: dict[str, list[float]] = {name: [] for name in contenders}

    def seconds(name: str) -> float:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            took, peak = pool.submit(_measured, contenders[name]).result()
        peaks[name].append(peak)
        return took

    result = compare(f"{title} (s)", {name: partial(seconds, name) for name in peaks}, peer, rounds)
    compare(
        "Its peak of memory (MB)", {name: each.pop for name, each in peaks.items()}, peer, rounds
    )
    return result


def _save_llama(folder: str, width: int = 256, layers: int = 4, dtype: Any = torch.float32) -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    config = LlamaConfig(vocab_size=50_000, num_attention_heads=4, **sizes)
    LlamaForCausalLM(config).to(dtype).save_pretrained(folder)


def _watching() -> Any:
    from transformers import TrainerCallback

    class Watching(TrainerCallback):
        def on_step_end(self, *_arguments: Any, **_options: Any) -> None:
            Watch().after_step(None)

    return Watching()


def _trainer(folder: str) -> None:
    import transformers

    rows = torch.from_numpy(np.load(f"{folder}/train.npy")).split(_CONTEXT)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    arguments = transformers.TrainingArguments(f"{folder}/out", **_THEIRS)
    data = [{"input_ids": row, "labels": row} for row in rows]
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=[_watching()]).train()


def _on_random_tokens(folder: str) -> list[str]:
    np.save(f"{folder}/train.npy", np.random.default_rng(0).integers(50_000, size=2**15))
    data = ["dataset=tokens", f"dataset.root={folder}/train.npy", "dataset.tokenizer=ids:50000"]
    return [*_OURS, *data, f"model.name={folder}"]


def large_vocabulary(rounds: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        _save_llama(folder)
        timed = {"evenstep": partial(trained, *_on_random_tokens(folder))}
        timed["Trainer"] = partial(_trainer, folder)
        return _time_and_memory("A step of 4,096 tokens, of 50,000 kinds", timed, "Trainer", rounds)


def _trl(folder: str) -> None:
    import datasets
    import trl

    # Its defaults recompute each block, and use bf16, which a CPU may emulate. These rows need no
    # padding, and so no packing, which it leaves to FlashAttention.
    options = _THEIRS | {"per_device_train_batch_size": 16, "assistant_only_loss": True}
    config = trl.SFTConfig(f"{folder}/out", activation_checkpointing=False, bf16=False, **options)
    chats = datasets.Dataset.from_json(f"{folder}/chats.jsonl")
    trl.SFTTrainer(folder, config, train_dataset=chats, callbacks=[_watching()]).train()


def sft(rounds: int) -> Result:
    """Conversations of 256 tokens, so that both have the same number in a step."""
    from transformers import AutoTokenizer

    tokenizer, draws = AutoTokenizer.from_pretrained(_CHAT_TOKENIZER), random.Random(0)

    def chat(asked: int) -> list[dict[str, str]]:
        texts = ("".join(draws.choices([" a", " the", " of"], k=n)) for n in (asked, 112))
        return [
            {"role": r, "content": t} for r, t in zip(("user", "assistant"), texts, strict=True)
        ]

    asked = 256 - len(tokenizer.apply_chat_template(chat(1), return_dict=True)["input_ids"]) + 1
    with tempfile.TemporaryDirectory() as folder:
        _save_llama(folder), tokenizer.save_pretrained(folder)
        rows = (json.dumps({"messages": chat(asked)}) + "\n" for _ in range(128))
        Path(folder, "chats.jsonl").write_text("".join(rows))
        own = [
            *_OURS,
            "dataset=tokens",
            f"dataset.root={folder}/chats.jsonl",
            f"model.name={folder}",
        ]
        own += [f"dataset.tokenizer={folder}", "dataset.messages_column=messages"]
        timed = {"evenstep": partial(trained, *own), "TRL": partial(_trl, folder)}
        return _time_and_memory("A step of SFT on 16 conversations", timed, "TRL", rounds)


class Loaded:
    """Logs the peak of memory that no file backs, from the building of the model to step 1."""

    peak = 0.0

    def on_start(self, context: Any) -> None:
        context.log({"loaded": Loaded.peak})

    @staticmethod
    def watch() -> None:
        before = _megabytes("RssAnon")
        while True:
            Loaded.peak = max(Loaded.peak, _megabytes("RssAnon") - before)
            time.sleep(0.005)


def watched_model(name: str, **_others: Any) -> Any:
    from transformers import LlamaForCausalLM  # noqa: F401

    from evenstep_lab.huggingface import transformers_model

    threading.Thread(target=Loaded.watch, daemon=True).start()
    return transformers_model(name)


def into_shards(rounds: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        _save_llama(folder, width=768, layers=32, dtype=torch.bfloat16)
        own = [each for each in _on_random_tokens(folder) if "callbacks" not in each]
        own += [
            "model._target_=language.watched_model",
            "+callbacks.loaded._target_=language.Loaded",
        ]
        own += ["parallel=fsdp", "launch.nproc=4", "dataset.context=8", "schedule.length=1batch"]

        def peak(is_lazy: bool) -> float:
            return trained(*own, f"parallel.meta_init={is_lazy}")[0]["loaded"]

        timed = {"meta_init": partial(peak, True), "without": partial(peak, False)}
        return compare(
            "Loading 380M parameters on 4 ranks, rank 0's peak (MB)", timed, "without", rounds
        )
