"""This process's place among the ranks, and the collectives that the engine uses."""

import io
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn

import torch
from torch import distributed as dist

from evenstep.containers import map_tensors
from evenstep.errors import SharedError, UserError
from evenstep.serialization import load

# The others wait this long for a rank that downloads or indexes a dataset.
HOST_TIMEOUT = timedelta(hours=6)


@dataclass
class Ranks:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    host_group: dist.ProcessGroup | None = None  # gloo, so that its collectives wait for no GPU
    store: dist.Store | None = None  # torchrun's, which answers even while the ranks hang
    timeout: timedelta | None = None  # launch.collective_timeout
    _wait_limit: timedelta | None = field(default=None, init=False)
    _failure: UserError | None = field(default=None, init=False)

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank. Values are tensors and plain containers."""
        if self.world_size == 1:
            return [value]
        mine, sizes = self._serialized(value)
        values = []
        for rank, size in enumerate(sizes):
            content = mine if rank == self.rank else torch.empty(size, dtype=torch.uint8)
            if size:
                dist.broadcast(content, rank, group=self.host_group)
            values.append(value if rank == self.rank else _deserialized(content))
        return values

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value on rank 0, and an empty list on the others."""
        if self.world_size == 1:
            return [value]
        mine, sizes = self._serialized(None if self.is_rank_zero else value)
        if not self.is_rank_zero:
            if len(mine):
                dist.send(mine, 0, self.host_group)
            return []
        values = [value]
        for rank, size in list(enumerate(sizes))[1:]:
            content = torch.empty(size, dtype=torch.uint8)
            if size:
                dist.recv(content, rank, self.host_group)
            values.append(_deserialized(content))
        return values

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value."""
        return self.all_gather(value if self.is_rank_zero else None)[0]

    def all_reduce_max(self, values: list[float]) -> list[float]:
        if self.world_size == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64)
        if self._failure is not None:  # a rank that comes late would answer the wrong call
            raise self._failure
        self._wait(dist.all_reduce(tensor, dist.ReduceOp.MAX, self.host_group, async_op=True))
        return tensor.tolist()

    def on_any_rank(self, flags: list[bool]) -> list[bool]:
        """For each flag, whether some rank has it set. One that has them all need not wait."""
        if self.world_size == 1:
            return flags
        votes = torch.tensor(flags, dtype=torch.uint8)
        work = dist.all_reduce(votes, dist.ReduceOp.MAX, self.host_group, async_op=True)
        if all(flags):
            return flags
        self._wait(work)
        return votes.bool().tolist()

    def agree(self, number: int) -> bool:
        """Whether every rank has the same one."""
        highest, lowest = self.all_reduce_max([number, -number])
        return highest == -lowest

    def groups(self, size: int) -> tuple[Any, Any]:
        """This rank's group of `size` neighbours, and that of the ranks at its place in each."""
        grid = torch.arange(self.world_size).view(-1, size)
        inner, outer = (
            dist.new_subgroups_by_enumeration(rows.tolist(), self.timeout)[0]
            for rows in (grid, grid.T)
        )
        return inner, outer

    def barrier(self) -> None:
        self.all_reduce_max([0])

    @contextmanager
    def share_errors(self, crashes: bool = False) -> Iterator[None]:
        """Ends with a barrier, and then raises any rank's UserError on every rank.

        With `crashes`, any other exception raises `Crashed` on every rank.
        Run no collective inside this block: a rank that has raised would never join it.
        """
        mine, news = None, None
        try:
            yield
        except Exception as error:
            if not (crashes or isinstance(error, UserError)):
                raise
            mine, news = error, (isinstance(error, UserError), str(error))
        for is_users, message in filter(None, self.all_gather(news)):
            raise (SharedError(message) if is_users else Crashed()) from mine

    @contextmanager
    def with_timeout(self) -> Iterator[None]:
        """Inside, `timeout` holds on the host too. Each call above starts with `all_reduce_max`."""
        self._wait_limit = self.timeout
        try:
            yield
        finally:
            self._wait_limit = None

    def _wait(self, work: Any) -> None:
        if self._wait_limit is None:
            work.wait()
            return
        try:
            work.wait(self._wait_limit)
        except RuntimeError as error:
            if work.is_completed():  # so it has failed, as when a rank has died
                raise
            self._failure = UserError(
                f"rank {self.rank} has waited for launch.collective_timeout="
                f"{self._wait_limit.total_seconds():g}seconds, and another has not come.\nRaise "
                "it, or set a shorter launch.stall_limit, which says where that rank is stuck."
            )
            raise self._failure from error

    def _serialized(self, value: Any) -> tuple[torch.Tensor, list[int]]:
        """The value's bytes, and how many every rank has. None has no bytes."""
        mine = torch.empty(0, dtype=torch.uint8)
        if value is not None:
            torch.save(map_tensors(value, _plain), buffer := io.BytesIO())
            mine = torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)
        sizes = self.all_reduce_max([len(mine) * (r == self.rank) for r in range(self.world_size)])
        return mine, list(map(int, sizes))


class Crashed(Exception):
    """Some rank has raised. On that rank, the cause is its exception."""

    def raise_on_its_rank(self, ranks: Ranks) -> NoReturn:
        if self.__cause__ is None:
            ranks.barrier()  # fails when that rank has reported its error and exited
        error = self.__cause__ or self
        raise error from error.__cause__


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """`weights_only=True` refuses a subclass, such as torchvision's BoundingBoxes."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return tensor if is_plain else tensor.as_subclass(torch.Tensor)


def _deserialized(content: torch.Tensor) -> Any:
    return load(io.BytesIO(content.numpy().tobytes())) if len(content) else None


@contextmanager
def without_process_group(stand_in: Any = None) -> Iterator[None]:
    """For users' code that one rank runs alone: it sees one process, and cannot wait for others."""
    world, dist.group.WORLD = dist.group.WORLD, stand_in
    try:
        yield
    finally:
        dist.group.WORLD = world


def all_gather_into(
    whole: torch.Tensor, own: torch.Tensor, group: Any = None, **options: Any
) -> Any:
    name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    return getattr(dist, name)(whole, own, group, **options)  # torch has renamed it


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR"))


def pick_device(kind: str, index: int = 0) -> torch.device:
    gpus = 0 if kind == "cpu" else torch.cuda.device_count()
    if kind != "cuda" and gpus == 0:
        return torch.device("cpu")
    if index >= gpus:
        raise UserError(
            f"launch.nproc asks for GPU number {index + 1}, but {gpus} are visible.\n"
            "Lower launch.nproc, or set launch.device=cpu."
        )
    return torch.device("cuda", index)


def torchrun_store() -> dist.Store:
    """torchrun's key-value store, which outlives a restart of the ranks."""
    store, _, _ = next(dist.rendezvous("env://"))
    return store


class Joining(NamedTuple):
    device: str = "cpu"  # or auto, cuda
    uses_gloo: bool = False  # on GPUs too, which several ranks can then share
    timeout: float | None = None  # of a collective, in seconds

    def device_of(self, local_rank: int) -> torch.device:
        shares = self.uses_gloo and self.device != "cpu" and torch.cuda.device_count()
        return pick_device(self.device, local_rank % shares if shares else local_rank)


def join(how: Joining, store: dist.Store | None) -> Ranks:
    """Joins the ranks that torchrun started or, with no store, is the only one."""
    local_rank = 0 if store is None else int(os.environ["LOCAL_RANK"])
    if (device := how.device_of(local_rank)).type == "cuda":
        torch.cuda.set_device(device)
    if store is None:
        return Ranks(device=device)
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    backend = "nccl" if device.type == "cuda" and not how.uses_gloo else "gloo"
    timeout = None if how.timeout is None else timedelta(seconds=how.timeout)
    try:
        dist.init_process_group(
            backend, timeout=timeout, store=store, rank=rank, world_size=world_size
        )
        host_group: Any = dist.new_group(backend="gloo", timeout=HOST_TIMEOUT)
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise UserError(
            f"gloo, which the ranks use beside NCCL too, could not connect them: {error}\nSet "
            "GLOO_SOCKET_IFNAME to the network interface that joins the nodes, such as eth0."
        ) from error
    if sys.version_info < (3, 12):
        # There, a loader worker deadlocks if it is forked just as one of gloo's threads enters
        # Python, which they do to free a finished collective's tensors. So let them finish.
        os.register_at_fork(before=lambda: time.sleep(0.02))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return Ranks(rank, world_size, local_rank, local_size, device, host_group, store, timeout)
