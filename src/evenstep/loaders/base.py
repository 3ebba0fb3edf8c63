"""The interface that a loader implements."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from evenstep.errors import UserError
from evenstep.samplers.stream import MicroBatch

Loaded = tuple[MicroBatch, Any]  # which records were asked for, and their collated data


class Loader(Protocol):
    """Brings the records of each micro-batch to the device. Only `batches` is required."""

    description: str = "custom"  # the plan's `loader` line
    # For a dataset without random access: where to resume reading. Saved in checkpoints.
    bookmark: dict[str, Any] | None = None
    # True if each rank's has other keys. A checkpoint then holds them all, and gives each rank all.
    bookmark_is_per_rank: bool = False

    @abstractmethod
    def batches(self, micro_batches: Iterable[MicroBatch]) -> Iterator[Loaded]:
        """Each micro-batch with its data on the device, in order."""

    def prepare(self) -> None:
        """Slow work before the first step, such as filling a cache. Runs on local rank 0 first."""
        return None

    def notes(self) -> list[str]:
        """Notes for the plan."""
        return []

    def probe(self) -> str | None:
        """A hash of the first records. The run is refused unless all ranks give the same."""
        return None

    def explain(self, error: BaseException) -> UserError | None:
        """A clearer message for an error that ended the run, if this loader caused it."""
        return None

    def activity(self) -> str | None:
        """What it is doing, for the message about a run that hangs. Called from another thread."""
        return None

    def close(self) -> None:
        """Stops workers and frees memory. `batches` may be called again afterwards."""
        return None
