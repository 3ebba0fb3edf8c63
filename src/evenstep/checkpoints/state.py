"""What a checkpoint holds. `migrate.py` gives an older one the keys that it lacks."""

from typing import Any, TypedDict

StateDict = dict[str, Any]
Layout = list[list[str]]  # the names of the parameters in each of an optimizer's groups


class OptimizerState(TypedDict, total=False):
    optimizer: StateDict | None
    optimizer_layout: Layout | None
    train_weights: list[Any] | None  # what training goes on from, where that is not `model`
    lr: float
    added_peaks: list[Any]  # the peak rate, and those of the groups that were added in training


class PhaseState(TypedDict, total=False):
    losses: StateDict  # since the last row of metrics
    overflow: dict[str, int]
    scaler: StateDict


class Checkpoint(OptimizerState, PhaseState, total=False):
    """The main optimizer, and the only phase of a plain task, have their keys at the top."""

    # Where the run is
    step: int
    records: int
    position: int
    stream: dict[str, Any]  # with `data`, by which a resume knows its records
    data: dict[str, Any]
    bookmark: Any  # the place in an iterable
    owes_validation: bool
    stopped: bool  # by a hook
    shared_as: str | None  # the digest of its sweep job, if other jobs may go on from it

    # What it has learned
    model: StateDict
    task: StateDict | None
    ema: StateDict | None
    buffers: dict[str, list[str]]
    frozen: list[str] | None
    in_eval: list[str] | None
    optimizers: dict[str, OptimizerState]
    phases: dict[str | None, PhaseState]

    # What it has measured
    best: StateDict
    plateau: list[float]
    tracker: StateDict
    callbacks: dict[str, Any]

    # Added as it is saved
    weights_hash: str | None
    left_out: dict[str, str]  # under `checkpoint.only_trained`: each such weight's hash
    task_left_out: dict[str, str]
    has_start_model: bool  # whether the task's start model is in a file of its own
    shards: dict[str, Any] | None  # under FSDP: where the other tensors are
