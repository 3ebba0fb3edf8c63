"""Saves checkpoints in the background. Training waits only for a copy in host memory.

One save runs at a time. Under FSDP, the ranks that hold the first copy of the model write their
shards, and the save counts once rank 0 has then renamed the `.pt` file that lists them.
"""

import copy
import os
import sys
import threading
import uuid
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from evenstep.checkpoints.files import SHARDS, WEIGHTS, Checkpoints, Roles
from evenstep.checkpoints.only_trained import hashes_of_frozen, without_unchanged
from evenstep.checkpoints.shard_files import ShardFolder, in_memory, memory_of
from evenstep.checkpoints.start_model import (
    gather_start_model,
    has_start_model,
    without_start_model,
)
from evenstep.checkpoints.weights_hash import weights_hash
from evenstep.clock.durations import DurationText, parse_duration
from evenstep.clock.plan import Event, Plan, make_event
from evenstep.containers import map_tensors
from evenstep.distributed.strategy import Strategy
from evenstep.dtensors import is_dtensor, whole
from evenstep.errors import SharedError, UserError, require_at_least
from evenstep.stores.url import check_url
from evenstep.tracking.mirror import Mirror
from evenstep.tracking.tracker import Tracker


@dataclass(frozen=True)
class CheckpointConfig:
    keep: int = 2
    keep_every: DurationText | None = None
    only_trained: bool = False
    background: bool = True
    gather: bool = True
    remote: str | None = None
    remote_code: bool = False

    def __post_init__(self) -> None:
        require_at_least("checkpoint.keep", self.keep, 1)
        if self.remote is not None:
            check_url("checkpoint.remote", self.remote)

    def keep_event(self, plan: Plan) -> Event:
        never = self.keep_every in (None, "never")
        every = None if never else parse_duration("checkpoint.keep_every", self.keep_every)
        return make_event(every, plan.ruler, plan.total_steps)


def on_host(state: dict[str, Any], always_copy: bool = False) -> dict[str, Any]:
    """So that a checkpoint loads where there is no GPU. Tied weights stay one tensor.

    With `always_copy`, nothing in it changes when training goes on.
    """
    by_memory: dict[Any, torch.Tensor] = {}
    by_id: dict[int, Any] = {}

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if (key := memory_of(tensor)) not in by_memory:
            by_memory[key] = tensor.detach().to("cpu", copy=always_copy)
        by_id[id(tensor)] = by_memory[key]
        return tensor

    map_tensors(state, move)
    return copy.deepcopy(state, by_id)


class Saver:
    def __init__(
        self,
        checkpoints: Checkpoints,
        config: CheckpointConfig,
        modules: dict[str, nn.Module],
        strategy: Strategy,
        tracker: Tracker,
        mirror: Mirror | None,
    ) -> None:
        """Every rank must call it together."""
        self.checkpoints, self.config = checkpoints, config
        self.tracker, self.mirror = tracker, mirror
        self.ranks, self.is_sharded = strategy.ranks, strategy.is_sharded
        self._frozen = hashes_of_frozen(modules) if config.only_trained else {}
        self._has_start_model = has_start_model(modules.get("task"))
        self._owes_start_model = not tracker.has_checkpoint
        self.writers = strategy.writers()
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        if self.is_sharded and sys.version_info < (3, 12):
            _join_at_fork(self)  # `ranks.join` says why gloo must be idle at a fork

    @property
    def is_writer(self) -> bool:
        return self.ranks.rank < self.writers.world_size

    @property
    def has_failed(self) -> bool:
        return self._error is not None or (self.mirror is not None and self.mirror.is_taken_over)

    def check_writers_see_the_folder(self) -> None:
        """A collective."""
        if not self.is_sharded:
            return
        token = self.ranks.broadcast(uuid.uuid4().hex)
        mark = self.checkpoints.folder.parent / f".{token}.0.partial"
        with self.ranks.share_errors():
            if self.ranks.is_rank_zero:
                mark.touch()
        is_blind = self.is_writer and not mark.exists()
        blind = [rank for rank, each in enumerate(self.ranks.all_gather(is_blind)) if each]
        if self.ranks.is_rank_zero:
            mark.unlink()
        if blind:
            raise SharedError(
                f"rank {blind[0]} must write shards to {mark.parent}, and cannot see that folder.\n"
                "Put hydra.run.dir on a shared disk, or keep parallel.shard_ranks within a node."
            )

    def start(self, state: Callable[[], Mapping[str, Any]], best: Any, roles: Roles) -> None:
        """Every rank calls it, after `wait`. `best` is for the summary."""
        if not (self.is_sharded or self.is_writer):
            return
        found, name = dict[str, Any](state()), ""
        start_model = self._take_start_model(found)
        if self.is_sharded:
            name = self.ranks.broadcast(f"step-{found['step']}-{uuid.uuid4().hex[:8]}")
            found = map_tensors(found, _sharded_by_rows_or_whole)
        if self.is_writer:
            summary = copy.deepcopy(self.tracker.summary("running", found["step"], best))
            held = [on_host(found, always_copy=self.config.background), start_model]
            arguments = held, summary, name, roles
            self._thread = threading.Thread(
                None, self._save, "evenstep-save", arguments, daemon=True
            )
            self._thread.start()

    def _take_start_model(self, state: dict[str, Any]) -> dict[str, Any] | None:
        """Takes it out of the state, and returns it if it has not been written yet."""
        if not self._has_start_model:
            return None
        task, is_owed = state["task"], self._owes_start_model
        state |= {"task": without_start_model(task), "has_start_model": True}
        if self.ranks.broadcast(is_owed) if self.is_sharded else is_owed:
            return gather_start_model(task, self._frozen.get("task", {}), self.ranks.is_rank_zero)
        return None

    def join(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def wait(self) -> None:
        """Raises what the save raised, once."""
        self.join()
        if (error := self._error) is not None:
            self._error = None
            raise error
        if self.mirror is not None:
            self.mirror.check_is_ours()

    def _save(self, held: list[Any], summary: dict[str, Any], name: str, roles: Roles) -> None:
        """It takes the state out of `held`, so that the copy is freed as soon as it is written."""
        try:
            if self.ranks.device.type == "cuda":  # a new thread starts on GPU 0
                torch.cuda.set_device(self.ranks.device)
            with self.writers.share_errors():
                self.tracker.flush(summary)
            if (start_model := held.pop()) is not None and self.ranks.is_rank_zero:
                self.checkpoints.save_start_model(start_model)
            state = without_unchanged(held.pop(), self._frozen, self.writers)
            if self.is_sharded:
                folder = ShardFolder(self.checkpoints.folder / SHARDS / name)
                state = folder.write(state, self.writers)
                state = _gathered(folder, state) if state and self.config.gather else state
            if self.ranks.is_rank_zero:
                self._commit(state, summary, roles)
        except OSError as error:
            self._error = UserError(
                f"the checkpoint of step {summary['step']} could not be written to "
                f"{self.checkpoints.folder}: {error}\n"
                "The checkpoint before it is whole. Make room on the disk, and resume."
            )
        except BaseException as error:
            self._error = error

    def _commit(self, state: dict[str, Any], summary: dict[str, Any], roles: Roles) -> None:
        is_whole = not self.is_sharded or self.config.gather
        state["weights_hash"] = (
            weights_hash(state["model"], state["left_out"]) if is_whole else None
        )
        self.checkpoints.save(state, roles)
        self.checkpoints.remove_unused_shards()
        self._owes_start_model = False
        self.tracker.note_saved(summary, state["weights_hash"], roles.last)
        if self.mirror is not None:
            self.mirror.request(self.checkpoints.files_to_mirror())


def _sharded_by_rows_or_whole(tensor: Any) -> torch.Tensor:
    """Such as a norm that a callback has kept, of which each rank holds a part."""
    return whole(tensor) if is_dtensor(tensor) and not tensor.placements[-1].is_shard(0) else tensor


def _gathered(folder: ShardFolder, state: dict[str, Any]) -> dict[str, Any]:
    """From the files, so that training takes no part in it."""
    attached = folder.attach(state)
    rest = [entry for entry in state["shards"]["tensors"] if entry[0][0] not in WEIGHTS]
    weights = in_memory({key: attached[key] for key in WEIGHTS})
    return state | weights | {"shards": state["shards"] | {"tensors": rest}}


def _join_at_fork(saver: Saver) -> None:
    reference = weakref.WeakMethod(saver.join)

    def before() -> None:
        if (join := reference()) is not None:
            join()

    os.register_at_fork(before=before)
