"""`evenstep export`: the weights, the classes and the preprocessing, for use without evenstep."""

import copy
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from evenstep.augment import Augment, Mix, Normalize, ResizedCrop, Transforms
from evenstep.checkpoints.only_trained import completed
from evenstep.checks.export import ExportCheck
from evenstep.config.factory import Factory
from evenstep.config.job import Job
from evenstep.config.saved import SavedRun
from evenstep.distributed.ranks import Ranks
from evenstep.errors import UserError, missing_extra
from evenstep.modules.roots import load_module_state
from evenstep.refusals import refuse
from evenstep.runs.trained import Trained
from evenstep.sources.images import input_of
from evenstep.sources.text.tokenizer import BYTES, load_tokenizer
from evenstep.sources.unlabelled import Inputs
from evenstep.storage import write_json
from evenstep.tools.export_folder import FORMAT, exporting
from evenstep.tools.predict import inputs_of

_BY_HAND = "You can call torch.onnx.export on evenstep.load(RUN) yourself."
_CPU = torch.device("cpu")


def export_run(
    saved: SavedRun, job: Job, trained: Trained, weights: str, kind: str, out: Path
) -> list[str]:
    """Returns the names of the files. None is written unless all can be."""
    plan = saved.folder.read("plan")
    with job.in_workdir(), closing(Factory(job, Ranks())) as factory:
        augment = factory.augment(factory.plan(plan["dataset_size"]))
        inputs = inputs_of(factory, plan, augment)
        header = {"format": FORMAT}
        record = {
            "checkpoint": trained.path.name,
            "step": trained.state["step"],
            "weights": weights,
        }
        with exporting(out, record) as folder:
            tokenizer = _tokenizer_of(saved.config)
            task, model = factory.task(), factory.model()
            state = completed(trained.state, {"model": model})
            model = trained.load(model, task, _CPU)["ema/" if weights == "ema" else ""]
            check = ExportCheck(factory, augment, task, model)
            if kind == "huggingface":
                _save_pretrained(model, plan, folder)
                _save_tokenizer(tokenizer, saved.config["dataset"], model, folder)
                check.compare("from_pretrained", partial(_from_pretrained, model, folder))
            else:
                _save_tensors(state[weights], folder / "model.safetensors")
                buffers = trained.state["buffers"].get("model", [])
                check.compare("load_state_dict", partial(_from_tensors, factory, folder, buffers))
            if kind == "onnx":
                _save_onnx(model, _example(check, augment, inputs), folder / "model.onnx")
            built_with = (getattr(model, "pretrained_cfg", None) or {}).get("built_with", {})
            record["model"] = built_with | saved.config["model"]
            write_json(folder / "classes.json", header | {"classes": plan["classes"]})
            steps = _preprocessing(augment, inputs, saved.config["augment"])
            if tokenizer is not None:
                lengths = (saved.config["dataset"].get(key) for key in ("max_length", "context"))
                longest = next(filter(None, lengths), plan.get("tokens_per_record"))
                steps = {"tokenizer": tokenizer, "max_length": longest}
            if table := factory.facts.get("table"):
                steps = {key: table[key] for key in ("columns", "missing")} | {
                    "input": steps["input"]
                }
            write_json(folder / "preprocessing.json", header | steps)
    return record["files"]


def _preprocessing(augment: Augment, inputs: Inputs | None, node: dict[str, Any]) -> dict[str, Any]:
    """What validation does to an input, in the order of the keys."""
    if type(augment) is Mix:
        augment, node = augment.base, node["base"]
    found: dict[str, Any] = {"input": inputs and {k: inputs[k] for k in ("shape", "dtype")}}
    if inputs is None:
        found["note"] = "First prepare an input as your dataset's own code does."
    is_known = type(augment).record in (Augment.record, Normalize.record, ResizedCrop.record)
    if isinstance(augment, Transforms):
        found["transforms"] = node.get("val") or []
    elif not is_known:
        found["augment"] = node
    if isinstance(augment, ResizedCrop):
        found["center_crop_fraction"] = augment.val_crop
        is_square = augment.val_mode == "center"
        found["center_crop_of"] = "the short side, as a square" if is_square else "each side"
        mode = augment.interpolation
        found["resize"] = {"size": [augment.size] * 2, "mode": mode, "antialias": True}
    if getattr(augment, "normalizes_itself", False):
        return found
    if isinstance(augment, Normalize) or (inputs and inputs["images"]):
        found["divide_by"] = 255
    if isinstance(augment, Normalize):
        channels = inputs["shape"][0] if inputs and inputs["shape"] else 3
        for name, values in zip(("mean", "std"), augment.mean_and_std(channels, _CPU), strict=True):
            found[name] = [float(f"{value:.7g}") for value in values.flatten().tolist()]
    return found


def _save_tensors(state: dict[str, Any], path: Path) -> None:
    from safetensors.torch import save_file

    if others := [key for key, value in state.items() if not isinstance(value, torch.Tensor)]:
        raise UserError(
            f"the model's state has {others[0]}, which is no tensor, and safetensors holds only "
            "tensors.\nUse the checkpoint itself: its key `model` is the state dict."
        )
    # Copies, since safetensors takes neither tied weights nor channels_last.
    copies = {k: v.clone(memory_format=torch.contiguous_format) for k, v in state.items()}
    save_file(copies, path, {"format": "pt"})


def _save_pretrained(model: Any, plan: dict[str, Any], folder: Path) -> None:
    if not hasattr(model, "save_pretrained"):
        raise UserError(
            f"--format huggingface needs a model with save_pretrained, and {type(model).__name__} "
            "has none.\nLeave --format out for plain safetensors."
        )
    if hasattr(model, "merge_and_unload"):  # peft's adapters, which transformers alone cannot load
        model = _merged(model)
    classes, config = plan["classes"] or [], getattr(model, "config", None)
    if config is not None and classes and getattr(config, "num_labels", None) == len(classes):
        config.id2label = dict(enumerate(classes))
        config.label2id = {name: number for number, name in enumerate(classes)}
    model.save_pretrained(folder)


def _merged(adapted: Any) -> Any:
    """An adapter on one of two tied layers must not be merged into both."""
    model = adapted.get_base_model()
    ends = model.get_output_embeddings(), model.get_input_embeddings()
    head, embedding = (getattr(each, "base_layer", each) for each in ends)
    if (head, embedding) != ends and getattr(head, "weight", None) is embedding.weight:
        head.weight = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False
    return adapted.merge_and_unload()


def _tokenizer_of(config: dict[str, Any]) -> str | None:
    names = (config[group].get("tokenizer") for group in ("dataset", "model", "task"))
    return next((each for each in names if isinstance(each, str)), None)


def _save_tokenizer(name: str | None, dataset: dict[str, Any], model: Any, folder: Path) -> None:
    """It pads and cuts as validation did."""
    if name == BYTES:
        print("Note: No tokenizer is saved: tokens are UTF-8 bytes, and 256 ends a text.")
    elif name is not None and hasattr(load_tokenizer(name), "save_pretrained"):
        tokenizer = copy.deepcopy(load_tokenizer(name))
        tokenizer.model_max_length = dataset.get("max_length") or tokenizer.model_max_length
        if "max_length" in dataset:  # texts are padded, and not packed
            tokenizer.padding_side = "right"
            if (padding := getattr(model.config, "pad_token_id", None)) is not None:
                tokenizer.pad_token = tokenizer.convert_ids_to_tokens(padding)
        tokenizer.save_pretrained(folder)


def _from_pretrained(model: Any, folder: Path) -> nn.Module:
    kind = type(model.get_base_model() if hasattr(model, "get_base_model") else model)
    return kind.from_pretrained(folder)


def _from_tensors(factory: Factory, folder: Path, buffers: list[str]) -> nn.Module:
    """With another seed, since the user's model will not draw what the run's did."""
    from safetensors.torch import load_file

    config = factory.job.config | {"seed": factory.settings.seed + 1}
    model = Factory(replace(factory.job, config=config, facts=factory.facts), Ranks()).model()
    state = load_file(folder / "model.safetensors")
    load_module_state(model.train(), state, buffers)
    return model


def _example(check: ExportCheck, augment: Augment, inputs: Inputs | None) -> torch.Tensor:
    """A few records, as the model gets them. Without the data, noise of their shape serves."""
    with suppress(UserError):
        if check.batch is not None and isinstance(example := input_of(check.batch), torch.Tensor):
            return example if len(example) > 1 else torch.cat([example] * 2)
    base = getattr(augment, "base", augment)
    if inputs is not None and type(base) is ResizedCrop:
        return torch.randn(2, (inputs["shape"] or [3])[0], base.size, base.size)
    if inputs is not None and inputs["images"] and inputs["shape"] and not augment.per_record:
        return torch.randn(2, *inputs["shape"])
    raise UserError(f"--format onnx needs the data, and a model that takes one tensor. {_BY_HAND}")


def _save_onnx(model: nn.Module, example: torch.Tensor, path: Path) -> None:
    if not all(map(find_spec, ("onnxscript", "onnxruntime"))):
        raise missing_extra("--format onnx", "onnx")
    import onnxruntime

    try:
        torch.onnx.export(
            model,
            (example,),
            path,
            input_names=["input"],
            output_names=["output"],
            dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
            external_data=False,
            verbose=False,
        )
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"torch cannot export this model to ONNX: {cause}\n{_BY_HAND}") from error
    other = torch.cat([example, example[:1]])  # of another size, so that a fixed one shows
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    theirs = torch.from_numpy(session.run(None, {"input": other.contiguous().numpy()})[0])
    with torch.no_grad():
        ours = _first_tensor(model(other))
    if not torch.allclose(theirs, ours, rtol=1e-2, atol=1e-3 * float(ours.abs().max())):
        refuse("export", f"the ONNX model's outputs differ from torch's. {_BY_HAND}")


def _first_tensor(outputs: Any) -> torch.Tensor:
    if isinstance(outputs, torch.Tensor):
        return outputs
    return _first_tensor(next(iter(outputs.values() if isinstance(outputs, dict) else outputs)))
