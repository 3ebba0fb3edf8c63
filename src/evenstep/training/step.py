"""One step of training, in the order in which it happens.

`take_step` sets the rates, runs each phase that is due, and updates the EMA. A phase is a loss and
the optimizers that it trains, and a task without `phases` has one, which has no name. Its `Step`
has two verbs, `backward` and `optimize`. `train_step=` replaces the two lines that call them.
"""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from evenstep.checkpoints.state import PhaseState
from evenstep.clock.lr import Curve
from evenstep.clock.schedulers import TorchScheduler
from evenstep.distributed.buffers import BufferCopy, sync_buffers
from evenstep.distributed.strategy import NO_CONTEXT, Number, Reducer, Strategy
from evenstep.dtensors import local
from evenstep.errors import SharedError
from evenstep.loaders.base import Loaded
from evenstep.rng import seed_globals
from evenstep.training.batch_loss import BatchLoss
from evenstep.training.clipping import clip, gradient_norm
from evenstep.training.ema import EMA
from evenstep.training.loss_meter import LossMeter
from evenstep.training.optimization import Optimization, Optimizers, needs_closure
from evenstep.training.overflow import Overflow, skipping_overflow, undo_if_overflowed
from evenstep.training.step_config import HALF_TYPES, StepConfig
from evenstep.training.task import MAIN, Sums, TaskForward, has_batch_loss

TrainStep = Callable[["Step"], object]


class StepBatch(NamedTuple):
    number: int  # of the step, from 1
    micro_batches: Iterable[Loaded]  # this rank's, and perhaps those of later steps after them
    counts: Sequence[int]  # how many micro-batches each rank has in this step
    records: int  # in the step, over all ranks
    next_log: int  # the step of the next row of metrics

    def kept(self, rank: int) -> "StepBatch":
        """With micro-batches that can be read more than once."""
        own = itertools.islice(self.micro_batches, self.counts[rank])
        return self._replace(micro_batches=list(own))


def take_step(
    batch: StepBatch,
    lr_curve: Curve,
    optimizations: Iterable[Optimization],
    phases: list["Step"],
    ema: EMA | None,
    is_skipped: bool,
) -> None:
    factor = float(lr_curve(batch.number))
    momentum = lr_curve.momentum if isinstance(lr_curve, TorchScheduler) else None
    for optimization in optimizations:
        optimization.set_rate(factor, momentum)
    if phases[0].reads_batch_again or is_skipped:
        batch = batch.kept(phases[0].rank)
    if is_skipped:  # its records have been read, so the next step gets its own
        return
    for step in phases:
        if batch.number % step.every == 0 and step.reducer is not None:
            step.run(batch)
    if ema is not None:
        ema.update()


class Step:
    """What a `train_step` is given, once for each phase that is due.

    It has the phase's `parameters` and `optimizer`, the step's `number`, and the name of the
    `phase`. Every rank must call its verbs in the same order. The engine makes it from the task's
    `forward`, the phase's `optimizations`, how many steps lie between its runs (`every`), the
    `strategy`, a `spare_batch` for padding, the `config`, any `train_step`, and the hook
    `before_optimizer_step`.
    """

    def __init__(
        self,
        *,
        phase: str | None,
        every: int,
        forward: TaskForward,
        optimizations: list[Optimization],
        strategy: Strategy,
        spare_batch: Callable[[], Loaded],
        config: StepConfig,
        train_step: TrainStep | None,
        before_optimizer_step: Callable[[str | None], None] | None,
    ) -> None:
        self.phase, self.every, self.number = phase, every, 0
        self.prefix = "train" if phase is None else f"train/{phase}"  # of its metrics
        optimizers = [optimization.optimizer for optimization in optimizations]
        self.optimizer: Any = optimizers[0] if len(optimizers) == 1 else Optimizers(optimizers)
        self.train_step = train_step
        self._needs_closure = needs_closure(type(self.optimizer))
        if train_step is None and self._needs_closure:
            self.train_step = lambda step: step.optimize(step.backward)
        self._forward, self._optimizations = forward, optimizations
        self._strategy, self._config, self._device = strategy, config, strategy.ranks.device
        self.rank, self._spare_batch = strategy.ranks.rank, spare_batch
        self._latest: Loaded | None = None  # a micro-batch, kept for padding
        self._has_batch_loss = has_batch_loss(forward.interface)
        self.reads_batch_again = bool(phase or self.train_step or self._has_batch_loss)
        self._hook = before_optimizer_step
        self._is_scaled = config.precision == "fp16"
        self._scaler = torch.amp.GradScaler(self._device.type, enabled=self._is_scaled)
        # Each phase draws its own random numbers.
        self._purpose = "forward" if phase in (None, MAIN) else f"forward {phase}"
        what = "the loss" if phase is None else f"the loss of {phase}"
        self.losses = LossMeter(strategy.ranks, what, skips_overflows=self._is_scaled)
        self.update_parameters()

    def run(self, batch: StepBatch) -> None:
        self.number, self._batch, self._passes = batch.number, batch, 0
        self._has_optimized = False
        self._unscaled: list[object] = []
        is_replayed = self.train_step is not None
        self._buffers = BufferCopy(self._forward) if self._is_scaled or is_replayed else None
        if self.train_step is None:
            self.backward()
            self.optimize()
        else:
            self._seed("train_step")
            with skipping_overflow(self.parameters) if self._is_scaled else NO_CONTEXT:
                self.train_step(self)
                if self.number == self.every and not self._has_optimized:
                    raise SharedError(
                        "the train_step did not call step.optimize() in its first step, so it "
                        "would train nothing.\nCall that, and not step.optimizer.step()."
                    )
        if self._is_scaled and self._passes:
            self._scaler.update()
        self._zero_grad()
        del self._batch

    def backward(self) -> Number:
        """Leaves the mean gradient of the whole batch in `.grad`, and returns the mean loss.

        It may be called again. It then sees the same batch, draws and buffers, and replaces the
        gradient. Only the first call is logged, and moves buffers.
        """
        if self._passes == 0:
            loss, weight, sums = self._accumulate()
            self.losses.add(self.number, loss, weight, sums)
            if self._is_scaled and self._buffers is not None:
                undo_if_overflowed(loss, self._buffers, self.parameters)
        else:
            assert self._buffers is not None
            self._zero_grad()
            with self._buffers.put_back():
                loss, weight, _ = self._accumulate()
        self._passes += 1
        _correct_for_weight(self.parameters, weight, self._batch.records)
        if self.train_step is None:  # which has no use for what follows
            if self._strategy.seeds_the_optimizer:
                self._seed("optimizer")
            return math.nan
        self._seed(f"optimizer {self._passes}")  # so that every rank draws alike
        if self._is_scaled:
            self._unscale_or_skip()
        return loss / weight

    def _accumulate(self) -> tuple[Number, Number, list[tuple[int, Sums]]]:
        """The loss and the weight over all ranks, and this rank's other sums by position."""
        reducer, strategy, batch = self.reducer, self._strategy, self._batch
        assert reducer is not None
        scale, all_sums = reducer.divisor / batch.records, []
        with _frozen(self._others) if self._others else NO_CONTEXT:
            loss_of = self._prepare_batch_loss(reducer).loss if self._has_batch_loss else self._loss
            passes = reducer.start(batch.counts)
            for number, (loaded, is_padding) in enumerate(self._micro_batches(passes)):
                is_last = number == passes - 1
                function = (
                    self._forward.idle if loaded is None else partial(loss_of, loaded, is_padding)
                )
                with reducer.accumulating(is_last), strategy.syncing(is_padding):
                    with self._config.autocast(self._device):
                        loss, weight, sums = reducer.forward(function)
                    if loss.dtype in HALF_TYPES.values():
                        loss = loss.float()
                    reducer.add_loss(loss.detach(), weight, is_last)
                    self._scaler.scale(loss).backward(_constant(scale, loss.dtype, loss.device))
                if sums and loaded is not None:
                    all_sums.append((loaded[0].positions.start, sums))
            if passes == 0:  # the scaler sets itself up at its first use
                self._scaler.scale(_constant(0.0, torch.float32, self._device))
            return *reducer.finish(), all_sums

    def _micro_batches(self, passes: int) -> Iterator[tuple[Loaded | None, bool]]:
        """One for each pass, with the generators keyed on it, and whether it is padding.

        Once this rank has none left, it repeats one as padding if the others' passes need it to.
        """
        own, count = iter(self._batch.micro_batches), self._batch.counts[self.rank]
        pads = self._strategy.passes_are_collective or self._has_batch_loss
        for number in range(passes):
            if number < count:
                loaded = next(own)
                self._latest = loaded if pads else None
            elif pads:
                loaded = self._latest = self._latest or self._spare_batch()
            else:
                yield None, True
                continue
            seed_globals(self._config.seed, self._purpose, loaded[0].positions.start, self._device)
            yield loaded, number >= count

    def _loss(self, loaded: Loaded, is_padding: bool) -> tuple[torch.Tensor, Number, Sums]:
        function = partial(self._forward.loss, loaded[1], self.phase)
        loss, weight, sums = self._strategy.in_lockstep(self.phase, function)
        return (loss * 0, 0, {}) if is_padding else (loss, weight, sums)

    def _prepare_batch_loss(self, reducer: Reducer) -> BatchLoss:
        """Encodes the micro-batches a first time, and takes the gradient of their loss."""
        strategy, config, batch = self._strategy, self._config, self._batch
        scale = self._scaler.scale(_constant(1 / batch.records, torch.float32, self._device))
        seed = partial(self._seed, "batch_loss")
        whole = BatchLoss(
            self._forward, strategy, batch.records, seed, scale if self._is_scaled else None
        )
        # Under `exact` there are always two passes, since one without a graph may round otherwise.
        if max(batch.counts) == 1 and not config.exact:
            return whole
        sync_buffers(self._forward, strategy.ranks)  # so that both passes start from the same
        buffers = BufferCopy(self._forward)
        passes = max(batch.counts) if strategy.passes_are_collective else batch.counts[self.rank]
        for loaded, is_padding in self._micro_batches(passes or 1):
            assert loaded is not None
            with torch.no_grad(), strategy.syncing(is_padding), config.autocast(self._device):
                reducer.without_backward(partial(whole.keep_rows, loaded, is_padding))
            if config.exact:
                buffers.restore()
        buffers.restore()
        with config.autocast(self._device):
            reducer.without_backward(whole.differentiate)
        return whole

    def optimize(self, closure: Callable[[], Any] | None = None) -> None:
        """Runs the hook `before_optimizer_step`, clips, and steps the optimizer.

        Args:
            closure: For an optimizer such as L-BFGS: calls `backward`, and returns the loss. The
                hook and the clipping then follow each call of it.
        """
        self._has_optimized = True
        if closure is not None:
            self._step_with(closure)
            return
        if self.train_step is not None:
            self._check_can_step()
        self._inspect_and_clip()
        if self._is_scaled and self.train_step is None:
            self._scaler.step(self.optimizer)  # a fused one skips an overflow on the device
        else:
            self.optimizer.step()

    def _check_can_step(self) -> None:
        if self._needs_closure:
            raise SharedError(
                f"{type(self.optimizer).__name__} needs a closure, and the train_step gives none.\n"
                "Use another optimizer, or call step.optimize(step.backward)."
            )
        if all(parameter.grad is None for parameter in self.parameters):
            raise SharedError(
                "the train_step calls step.optimize() with no gradients.\nCall step.backward() "
                "first, and leave zero_grad to evenstep."
            )

    def _inspect_and_clip(self) -> None:
        max_norm = self._config.clip_grad_norm
        is_logged = self._batch.next_log < self.number + self.every and self._batch.next_log > 0
        if self._is_scaled and self.train_step is None and (is_logged or max_norm or self._hook):
            self._scaler.unscale_(self.optimizer)
        if self._hook is not None:
            self._hook(self.phase)
        if is_logged or max_norm:
            norm = gradient_norm(self.parameters, self._strategy.is_exact_fsdp)
            if is_logged:
                self.losses.grad_norm = norm
            if max_norm:
                clip(self.parameters, max_norm, norm)

    def _step_with(self, closure: Callable[[], Any]) -> None:
        def evaluate() -> Any:
            if (loss := closure()) is None:
                raise SharedError(
                    "the closure of step.optimize must return step.backward()'s loss."
                )
            self._inspect_and_clip()
            return loss

        before = copy.deepcopy(self.optimizer.state_dict()) if self._is_scaled else None
        try:
            self.optimizer.step(evaluate)
        except Overflow:  # which has left the optimizer half way
            self.optimizer.load_state_dict(before)
            raise

    def _unscale_or_skip(self) -> None:
        # The scaler unscales an optimizer only once a step, so each pass stands in as another.
        self._unscaled.append(stand_in := SimpleNamespace(param_groups=self.optimizer.param_groups))
        self._scaler.unscale_(stand_in)  # type: ignore[arg-type]
        if not gradient_norm(self.parameters).isfinite():
            raise Overflow

    def _seed(self, purpose: str) -> None:
        seed_globals(self._config.seed, f"{purpose} {self.phase}", self.number, self._device)

    def _zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def update_parameters(self) -> None:
        """A collective, for whenever other parameters are trained, since a reducer fixes them."""
        self.parameters = [p for each in self._optimizations for p in each.parameters]
        trainable = [p for p in self._forward.parameters() if p.requires_grad]
        in_phase = set(self.parameters)
        self._others = [p for p in trainable if p not in in_phase and self.phase is not None]
        self.reducer: Reducer | None = None
        if len(trainable) > len(self._others):
            with _frozen(self._others):
                self.reducer = self._strategy.reducer(self._forward)
        elif self.phase is None:
            raise SharedError("every parameter is frozen now, so there is nothing to train.")

    def take_metrics(self) -> dict[str, float]:
        means = self.losses.take_means()
        may_rest = self.phase is not None or self._config.skip_steps
        if may_rest and means.keys() == {"loss"} and math.isnan(means["loss"]):
            return {}  # it has not run since the last row
        if self.losses.skipped:
            means["skipped_steps"] = self.losses.skipped
        return {f"{self.prefix}/{name}": value for name, value in means.items()}

    def state_dict(self) -> PhaseState:
        return {
            "losses": self.losses.state_dict(),
            "overflow": {"skipped": self.losses.skipped, "in_a_row": self.losses.in_a_row},
            "scaler": self._scaler.state_dict(),
        }

    def load_state_dict(self, state: PhaseState) -> None:
        self.losses.load_state_dict(state["losses"])
        self.losses.skipped = state["overflow"]["skipped"]
        self.losses.in_a_row = state["overflow"]["in_a_row"]
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])


@lru_cache(maxsize=16)
def _constant(value: float, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.full((), value, dtype=dtype, device=device)


def _correct_for_weight(parameters: list[nn.Parameter], weight: Number, records: int) -> None:
    """Turns the gradient of L / B into that of L / W, as `distributed/strategy.py` explains."""
    on_device = isinstance(weight, torch.Tensor) and not weight.is_cpu  # reading it would wait
    if on_device or float(weight) != records:
        weight = torch.as_tensor(weight)
        correction = torch.where(weight > 0, records / weight, 0.0)
        if gradients := [local(p.grad) for p in parameters if p.grad is not None]:
            # On a GPU, this is one kernel only if the factor has the gradients' dtype.
            is_fp32 = on_device and gradients[0].dtype == torch.float32
            torch._foreach_mul_(gradients, correction.float() if is_fp32 else correction)


@contextmanager
def _frozen(parameters: list[nn.Parameter]) -> Iterator[None]:
    for parameter in parameters:
        parameter.requires_grad = False
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad = True
