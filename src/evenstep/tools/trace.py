"""All that a step computes, as hashes in the order in which it happens."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from evenstep.checkpoints.weights_hash import tensor_hash
from evenstep.checks.samples import read_items
from evenstep.config.experiment import Experiment
from evenstep.containers import tensors_in
from evenstep.errors import UserError
from evenstep.rng import preserved_generators
from evenstep.sources.digest import digest
from evenstep.sources.kinds import is_iterable
from evenstep.tools.records import record_rows
from evenstep.training.optimization import Optimization
from evenstep.training.step import StepBatch
from evenstep.training.trainer import Trainer


class Event(NamedTuple):
    digest: str
    detail: str  # to show beside it, such as a module's class


Events = dict[tuple[int, str, int], Event]  # by the step, what it is, and how often that has been


@dataclass
class _Edge:
    """A tensor between modules, by which its gradient is named."""

    made_by: str | None = None
    read_by: list[str] = field(default_factory=list)


class Tracer:
    def __init__(self, experiment: Experiment, trainer: Trainer) -> None:
        self.experiment, self.trainer, self.step = experiment, trainer, 0
        self.events: Events = {}
        self._counts = Counter[tuple[int, str]]()
        self._edges: dict[tuple[Any, int], _Edge] = {}
        self._modules = {
            name or "the model": module
            for prefix, root in experiment.modes.roots.items()
            for name, module in root.named_modules(prefix=prefix)
        }

    def note(self, what: str, value: Any, detail: str = "") -> None:
        tensors = tensors_in(value)
        content = " ".join(map(tensor_hash, tensors)) if tensors else repr(value)
        self._counts[self.step, what] += 1
        self.events[self.step, what, self._counts[self.step, what]] = Event(content, detail)

    def weights(self) -> dict[str, torch.Tensor]:
        return {
            f"{prefix}.{name}".lstrip("."): value
            for prefix, root in self.experiment.modes.roots.items()
            for name, value in root.state_dict().items()
            if torch.is_tensor(value)
        }

    def note_first_weights(self) -> None:
        weights = self.weights()
        for name, value in weights.items():
            self.note(f"the first weights of {name}", value, f"shape {list(value.shape)}")
        self.note("the number of the first weights' tensors", len(weights), str(len(weights)))

    @contextmanager
    def tracing(self, batch: StepBatch) -> Iterator[None]:
        self.step, trainer = batch.number, self.trainer
        self._note_batch(batch)
        with ExitStack() as hooks:
            for name, module in self._modules.items():
                if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    before, after = partial(self._before, name), partial(self._after, name)
                    hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(after))
            for parameter, names in trainer.grouping.names.items():
                if parameter.requires_grad:
                    note = partial(self.note, f"the gradient of {names[0]}")
                    hooks.enter_context(parameter.register_hook(note))
            for each in trainer.optimizations.values():
                with suppress(AttributeError):  # a wrapper may not have set hooks up
                    hook = partial(self._after_update, each)
                    hooks.enter_context(each.optimizer.register_step_post_hook(hook))
            yield
        self._edges.clear()
        for name, value in self.weights().items():
            self.note(f"{name}, as the step and its hooks leave it", value)

    def _note_batch(self, batch: StepBatch) -> None:
        loaded, train = list(batch.micro_batches), self.experiment.splits.train
        skips = self.experiment.settings.skips(self.step)
        self.note("whether the step is in skip_steps", skips, str(skips).lower())
        self.note("the batch's size", batch.records, str(batch.records))
        records = [record for each, _ in loaded for record in each.records.tolist()]
        if not is_iterable(train):
            self.note("the batch's records, which the sampler has chosen", records)
            with preserved_generators(), suppress(UserError):
                items = read_items(self.experiment.factory, train, records, times=1)[0]
                rows = record_rows(train, np.array(records))
                for (record, _, file, before), item in zip(rows, items, strict=False):
                    where = file or ("" if before is None else f"{before} before the holdout")
                    self.note(f"the batch: the content of record {record}", digest(item), where)
        sizes = [len(each.positions) for each, _ in loaded]
        self.note("the batch's cut into micro-batches", sizes, str(sizes))
        for _, data in loaded:
            self.note("the batch, as it is augmented and collated", digest(data))

    def _before(self, name: str, _module: nn.Module, *inputs: Any) -> None:
        tensors = tensors_in(inputs)
        maker = "the task" if name == "the model" else f"the code of {_parent(name)}"
        self.note(f"the input of {name}, from {maker}", tensors)
        for edge in self._edges_of(tensors):
            # Of a module and those inside it, the innermost is the one that reads.
            edge.read_by = [*(each for each in edge.read_by if each != _parent(name)), name]

    def _after(self, name: str, module: nn.Module, _inputs: Any, output: Any) -> None:
        self.note(f"the output of {name}", tensors := tensors_in(output), type(module).__name__)
        for edge in self._edges_of(tensors):
            edge.made_by = name

    def _edges_of(self, tensors: list[torch.Tensor]) -> Iterator[_Edge]:
        for tensor in (each for each in tensors if each.grad_fn is not None):
            if (key := (tensor.grad_fn, tensor.output_nr)) not in self._edges:
                self._edges[key] = _Edge()
                tensor.register_hook(partial(self._on_gradient, self._edges[key]))
            yield self._edges[key]

    def _on_gradient(self, edge: _Edge, gradient: torch.Tensor | None) -> None:
        if edge.read_by:
            classes = ", ".join(type(self._modules[each]).__name__ for each in edge.read_by)
            what = f"the gradient from the backward pass of {' or '.join(edge.read_by)}"
            self.note(what, gradient, classes)
        elif edge.made_by == "the model":
            self.note("the gradient from the task's loss", gradient)
        elif edge.made_by is not None:
            after = f"the code after {edge.made_by} in {_parent(edge.made_by)}"
            self.note(f"the gradient from the backward pass of {after}", gradient)

    def _after_update(self, optimization: Optimization, *_: Any) -> None:
        self.note("the learning rate of the update", optimization.lr, f"{optimization.lr:.6g}")
        for parameter in optimization.parameters:
            name = self.trainer.grouping.names[parameter][0]
            self.note(f"the optimizer's update of {name}, from the same gradient", parameter)


def _parent(name: str) -> str:
    return name.rpartition(".")[0] or "the model"
