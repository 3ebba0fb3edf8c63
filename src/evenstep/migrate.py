"""Brings what an earlier release stored up to today's format, as it is read.

A migrated config says in today's words what that run did. Where today's defaults do the same, it
equals the config that the same command composes today, so that a sweep knows its finished jobs.
"""

import codecs
import copy
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from evenstep.containers import map_leaves
from evenstep.errors import UserError
from evenstep.modules.roots import Roots, parameter_names
from evenstep.refusals import CHECKS
from evenstep.sources.text.local_files import KINDS, local_files
from evenstep.sources.text.text_tables import suffix_of
from evenstep.tracking.directions import known_mode
from evenstep.tracking.run_folder import RunFolder

Config = dict[str, Any]
Metadata = dict[str, Any]  # run.json

_TEXT_READERS = ("evenstep.sources.huggingface", "evenstep.sources.tokens")
_GROUPS = {"dataset", "sampler", "model", "task", "lr", "best"}
_PEEKED_BYTES = 2**16
# `_target_` strings whose code has moved, and where it is now.
_MOVED = {
    "evenstep.loaders.choosing.auto": "evenstep.loaders.auto",
    "evenstep.loaders.choosing.in_workers": "evenstep.loaders.in_workers",
    "evenstep.sources.folders.image_folder": "evenstep.sources.image_folder",
    "evenstep.sources.manifests.manifest": "evenstep.sources.manifest",
    "evenstep.sources.npy.array_files": "evenstep.sources.array_files",
    "evenstep.sources.shards.tar_shards": "evenstep.sources.tar_shards",
}
# What later formats added, as an earlier checkpoint would have it.
_ADDED_TO_CHECKPOINTS: dict[str, Any] = {
    "numpy": [],
    "buffers": {},
    "optimizer_layout": None,
    "train_weights": None,
    "overflow": {"skipped": 0, "in_a_row": 0},
    "data": {},
    "added_peaks": [0, []],
    "optimizers": {},
    "phases": {},
    "frozen": None,
    "in_eval": None,
    "callbacks": {},
    "weights_hash": None,
    "left_out": {},
    "stopped": False,
    "plateau": [],
    "shards": None,
    "task_left_out": {},
}
READ_DIFFERENTLY = (
    "If the files are as they were, the release that started this run misread them: it stripped or "
    "merged cells of a table, doubled a start token, trained on a README, left .md files out or "
    "renamed classes. Train it again."
)


def read_run(folder: RunFolder) -> tuple[Config, Metadata]:
    """The run's config and `run.json`."""
    config, metadata = folder.read_config(), folder.read("run")
    if metadata.pop("format", None) == 1:
        metadata["first_format"] = 1
        config = map_leaves(
            config, lambda value: isinstance(value, str) and value in _MOVED, _MOVED.get
        )
        if any(folder.path.glob("checkpoints/finished-step-*.pt")):
            metadata["lengthened"] = ["an unknown step"]
        # It has `accept` if a resume was killed between writing the two files.
        if "accept" not in config and config.keys() >= _GROUPS:
            _from_format_1(config, metadata, folder)
    return config, {"links": {}, "commits": {}} | metadata


def updated_checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    state = copy.deepcopy(_ADDED_TO_CHECKPOINTS) | state
    state["tracker"] = {"pending": {}} | state["tracker"]
    if "losses" in state:
        state["losses"] = {"sums": {}, "grad_norm": None} | state["losses"]
    return state


def format_1_layout(
    roots: Roots, scale: Callable[[str], float | None], decays: Callable[[nn.Parameter], bool]
) -> list[list[str]]:
    """The optimizer's groups in such a checkpoint, which stores no names. The task's were one."""
    groups: dict[object, list[str]] = {}
    for name, parameter in roots[""].named_parameters():
        if scale(name) != 0 and parameter.requires_grad:
            groups.setdefault((scale(name) or 1.0, decays(parameter)), []).append(name)
    if "task" in roots and (own := list(roots["task"].parameters())):
        names = parameter_names(roots)
        groups["task"] = [names[parameter][0] for parameter in own]
    return list(groups.values())


def is_migrated(metadata: Metadata) -> bool:
    return "first_format" in metadata


def check_can_resume(metadata: Metadata, config: Config, model: Any) -> None:
    """Refuses a run that only the faulty code of its release could continue."""
    if not is_migrated(metadata) or not config["task"]["_target_"].endswith(".CausalLM"):
        return
    declared, dataset = getattr(model, "config", None), config["dataset"]
    window = getattr(declared, "sliding_window", None) or float("inf")
    if getattr(declared, "output_router_logits", False):
        cause = "left the router's loss out"
    elif dataset.get("packing") != "documents":
        return
    elif window < dataset["context"]:
        cause = "ignored the model's sliding window in packed rows"
    elif not getattr(model, "keeps_documents_apart", True):
        cause = "let the documents of a packed row leak into each other"
    else:
        return
    raise UserError(
        f"the release that started this run {cause}, so it cannot go on as it was trained.\n"
        "Train it again. `evenstep export` and `evenstep fork` still take its weights."
    )


def _from_format_1(config: Config, metadata: Metadata, folder: RunFolder) -> None:
    plan: dict[str, Any] = {}
    with suppress(UserError):
        plan = folder.read("plan")
    notes = "\n".join(plan.get("notes", ()))
    config["accept"] = [name for name in CHECKS if name not in ("export", "trained_on", "secrets")]
    _keep_reading(config, metadata["links"], notes)
    _keep_validation(config, metadata, plan, notes)
    _keep_direction(config, plan.get("best") or folder.read_summary().get("best"))
    _keep_model(config["model"], config["task"])
    _keep_decay(config["lr"], plan)
    _keep_batch_norm(config, metadata)


def _keep_validation(config: Config, metadata: Metadata, plan: dict[str, Any], notes: str) -> None:
    dataset, links = config["dataset"], metadata["links"]
    if dataset.get("val_fraction") or dataset.get("folds"):  # which won over the data's own
        dataset |= {"val": None, "split_by": "index"}
    elif "Validation uses the test split" in notes or (not plan and dataset.get("val") is None):
        dataset["val"] = copy.deepcopy(dataset.get("test"))
        links |= {k.replace("dataset.test.", "dataset.val."): v for k, v in links.items()}
    elif not plan.get("has_val", True) and "left out" in notes.lower():  # now it may be read
        dataset |= {"val": None, "test": None}
    is_typed = _is_typed("dataset.val_fraction", metadata)
    if dataset.get("val_fraction") == 0 and not is_typed:
        dataset["val_fraction"] = None


def _is_typed(key: str, metadata: Metadata) -> bool:
    return any(each.partition("=")[0].lstrip("+~") == key for each in metadata["overrides"])


def _keep_batch_norm(config: Config, metadata: Metadata) -> None:
    """Its statistics were each rank's own. On one rank, or with a fixed cut, they still are."""
    if not (config.get("sync_batchnorm") or _is_typed("sync_batchnorm", metadata)):
        had_several = any(each["world_size"] > 1 for each in metadata.get("sittings", ()))
        config["sync_batchnorm"] = (
            False if had_several and not config.get("micro_batch_size") else None
        )


def _keep_reading(config: Config, links: dict[str, str], notes: str) -> None:
    """What was guessed from the files is now stated."""
    dataset, stated = config["dataset"], dict[str, Any]()
    reader = str(dataset["train"].get("_target_"))
    for name, encoding in re.findall(r"(?m)^(.*) is read as (Windows-1252|UTF-16)\.", notes):
        is_weights = any(str(each).endswith(name) for each in config["sampler"].values())
        (config["sampler"] if is_weights else stated)["encoding"] = encoding
    if reader in _TEXT_READERS and dataset["train"].get("documents") is None:
        stated |= _table_options(dataset["train"])
    if reader.endswith(".array_files") and re.search(r"Arrays left out: .*\bsplit\b", notes):
        stated["split_column"] = False
    for split in ("train", "val", "test") if stated else ():
        if (node := dataset.get(split)) and node["_target_"] == reader:
            node |= stated
            if "dataset.root" in str(links.get(f"dataset.{split}.root")):  # a file of conf/
                dataset |= stated
                links |= {f"dataset.{split}.{key}": f"${{dataset.{key}}}" for key in stated}


def _table_options(node: Config) -> dict[str, Any]:
    try:
        path = local_files(node["root"] or "\0", "train", node.get("splits"))[0]
        with path.open("rb") as file:
            head = file.read(_PEEKED_BYTES)
            file.seek(max(file.seek(0, 2) - _PEEKED_BYTES, 0))
            tail = file.read()
    except (UserError, OSError, ValueError, LookupError):  # on the Hub, or moved
        return {"split_column": False}
    kind, header = (
        KINDS.get(suffix_of(Path(path.name))),
        head.partition(b"\n")[0].replace(b"\0", b""),
    )
    names = {"text": b"", "parquet": tail, "arrow": head}.get(str(kind), header)
    has_split = path.suffix == ".gz" or re.search(rb"(?i)\bsplit\b", names)
    options: dict[str, Any] = {"split_column": False} if has_split else {}
    if kind in ("csv", "json", "text") and path.suffix != ".gz":
        options |= _encoding_of(head)
    if kind == "csv":
        usual = "\t" if suffix_of(path) == ".tsv" else ","
        used = max([usual, *",;\t|"], key=lambda each: header.count(each.encode()))
        options |= {} if used == usual else {"delimiter": used}
        options |= {"quoting": "csv"} if used == "\t" else {}
    return options


def _encoding_of(head: bytes) -> dict[str, str]:
    """The plan named it only if the table was not in the cache yet."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return {"encoding": "UTF-16"}
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return {"encoding": "Windows-1252"}
    return {}


def _keep_direction(config: Config, best: dict[str, Any] | None) -> None:
    """Only a guess is written down, since a task's own direction still holds."""
    is_guess = best and best.get("mode_is_guessed", True) and config["best"]["mode"] is None
    if best and is_guess and known_mode(best["metric"]) != best["mode"]:
        config["best"]["mode"] = best["mode"]


def _keep_model(model: Config, task: Config) -> None:
    builder = model["_target_"].rpartition(".")[2]
    if builder in ("transformers_model", "timm_model"):
        model["classes"] = None  # a trained head kept its own order
    if builder == "transformers_model":
        if model.get("lora") and model.get("head") == "classification":
            model["lora"].setdefault("modules_to_save", [])
        if not model.get("pretrained", True) and model.get("tokenizer") is None:
            model["tokenizer"] = task.get("tokenizer")
    if builder == "torchvision_model" and model.get("weights"):
        if model["name"].lower() in ("googlenet", "inception_v3"):
            model.setdefault("transform_input", False)
        elif model["name"].lower().startswith("vit") and "E2E" in model["weights"]:
            model["weights"] = None  # it was built for 224 pixels; the checkpoint has its weights


def _keep_decay(lr: Config, plan: dict[str, Any]) -> None:
    """Under `batch_ramp`, a decay lasted as many steps as that much data takes at the start."""
    found = re.fullmatch(r"([\d_.]+) ?(token|record|epoch)s?", str(lr.get("decay")))
    if not (found and plan.get("batch_ramp") and lr["_target_"].endswith(".WSD")):
        return
    per_unit = {"token": 1 / (plan["tokens_per_record"] or 1), "epoch": plan["records_per_epoch"]}
    left, steps = float(found[1]) * per_unit.get(found[2], 1), 0
    sizes, size = dict(map(tuple, plan["batch_ramp"])), plan["batch_size"]
    while left > 1e-6:
        steps += 1
        size = sizes.get(steps, size)
        left -= size
    lr["decay"] = f"{steps}batches"
