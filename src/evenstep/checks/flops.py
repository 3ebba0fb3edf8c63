"""Estimates the FLOPs of training on a record, from forward passes without gradients.

It counts matrix products, convolutions and attention, with a multiply-add as two. The backward pass
repeats each product once for every operand that depends on a trained weight: twice in most layers,
once in a frozen one, and never in a teacher. Recomputation is not counted, as is usual for MFU.
"""

import math
import statistics
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.weak import WeakIdKeyDictionary

from evenstep.checks.samples import Sample, read_sample, spread_over
from evenstep.config.experiment import Experiment
from evenstep.config.instantiate import target_of
from evenstep.config.trial import Trial
from evenstep.containers import tensors_in
from evenstep.modules.roots import parameter_names
from evenstep.samplers import ByLength
from evenstep.sources.kinds import is_iterable, unwrapped
from evenstep.sources.text.token_rows import TokenRows
from evenstep.training.gpu import BATCH_NORMS
from evenstep.training.optimization import needs_closure

_RECORDS_THAT_VARY = 32
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_CHUNKED_LOSS = getattr(functional, "linear_cross_entropy", None)  # older releases lack it


def flops_per_record(experiment: Experiment, train: Sample) -> float | None:
    """None if it cannot be told. The ranks make no difference to it."""
    specs = experiment.grouping.specs.values()
    if experiment.train_step or any(needs_closure(target_of(s.node, s.key)) for s in specs):
        return None  # it may pass over the batch any number of times
    # The task may need gradients or its hooks. A mistake in it shows later.
    with suppress(Exception), Trial.of(experiment) as trial:
        counts = _counts(experiment, trial, train, 2)
        dataset, sampler = train.feed.dataset, experiment.pipeline.stream.sampler
        is_uneven = counts[0] != counts[1] or isinstance(sampler, ByLength)
        if is_uneven and not isinstance(unwrapped(dataset)[0], TokenRows):
            if not is_iterable(dataset) and experiment.pipeline.stream.slicing.group_size == 1:
                records = spread_over(len(dataset), _RECORDS_THAT_VARY)
                train = read_sample(experiment.factory, "train", train.feed, records)
            counts = _counts(experiment, trial, train, len(train.records))
        return statistics.fmean(counts) or None
    return None


def _counts(experiment: Experiment, trial: Trial, sample: Sample, times: int) -> list[float]:
    """For a record, at positions all over the run, since an augmentation may grow its images."""
    has_norm = any(isinstance(module, BATCH_NORMS) for module in experiment.model.modules())
    size = max(experiment.pipeline.stream.slicing.group_size, 2 if has_norm else 1)
    grouping, counts = experiment.grouping, []
    copies = {names[0]: copy for copy, names in parameter_names(trial.roots).items()}
    trial.modes.train()
    for number in range(times):
        slots = [(number * size + n) % len(sample.records) for n in range(size)]
        batch = sample.batch(slots, experiment.plan.end_position * (2 * number + 1) // (2 * times))
        total = 0.0
        for phase in trial.forward.phases or [None]:
            trained = [
                copies[names[0]]
                for parameter, names in grouping.names.items()
                if parameter.requires_grad and phase in (None, grouping.owners[parameter])
            ]
            forward = FlopCounterMode(display=False, custom_mapping=_ATTENTION_ON_CPU)
            with trial.calling(0, autocasts=True), forward, _Training(forward, trained) as counter:
                trial.forward.loss(batch, phase)
            total += counter.flops / (1 if phase is None else grouping.specs[phase].every)
        counts.append(total / size)
    return counts


def _attention(query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **_o: Any) -> int:
    """The whole square, as for torch's kernels on a GPU, and in the usual formula."""
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


_ATTENTION_ON_CPU = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention}


class _Training(TorchFunctionMode):
    """Follows which tensors autograd would need a gradient for, and adds up the FLOPs."""

    def __init__(self, forward: FlopCounterMode, trained: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.forward, self.flops = forward, 0
        self._needs_gradient = WeakIdKeyDictionary(dict.fromkeys(trained))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = self.forward.get_total_flops()
        result = func(*args, **(kwargs or {}))
        operands = [each for each in tensors_in((args, kwargs)) if each in self._needs_gradient]
        flops = _own_formula(func, args) or self.forward.get_total_flops() - before
        self.flops += flops * (1 + min(sum(each.ndim > 1 for each in operands), 2))
        if operands and func is not torch.Tensor.detach:
            written = args[0] if func is torch.Tensor.__setitem__ else result
            floats = (each for each in tensors_in(written) if each.is_floating_point())
            self._needs_gradient.update(dict.fromkeys(floats))
        return result


def _own_formula(func: Any, args: Any) -> int:
    """For what torch's counter takes for nothing."""
    if func is _CHUNKED_LOSS:
        return 2 * math.prod(args[0].shape[:-1]) * args[1].numel()
    if func in _RECURRENT:
        weights = args[2] if isinstance(args[2], list) else args[3]  # a packed sequence has sizes
        return 2 * math.prod(args[0].shape[:-1]) * sum(w.numel() for w in weights if w.ndim == 2)
    return 0
