"""The `perf/` metrics."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from evenstep.clock.ruler import Ruler

_HIGH_DATA_WAIT = 0.25
_SECONDS_WORTH_ADVICE = 5.0


class Throughput:
    """Rates count the time spent training, and leave out validation and checkpoints."""

    def __init__(
        self, ruler: Ruler, flops_per_record: float | None, peak_flops: float | None
    ) -> None:
        self.ruler, self.flops_per_record, self.peak_flops = ruler, flops_per_record, peak_flops
        self.seconds_before = 0.0  # in earlier attempts of a resumed run
        self.trained = self.waited = 0.0
        self.start(0)

    def start(self, step: int) -> None:
        self._started = self._mark = time.perf_counter()
        self._step = step

    @property
    def seconds(self) -> float:
        return self.seconds_before + time.perf_counter() - self._started

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._mark += time.perf_counter() - start

    def take(self, step: int, seconds_waited: float) -> dict[str, float]:
        """The rates since they were last taken."""
        now = time.perf_counter()
        seconds = max(now - self._mark, 1e-9)
        records = self.ruler.records_after(step) - self.ruler.records_after(self._step)
        self._mark, self._step = now, step
        if records == 0:  # resumed in the middle of this step's validation
            return {}
        self.trained += seconds
        self.waited += seconds_waited
        wait = min(seconds_waited / seconds, 1.0)
        rates = {
            "perf/records_per_s": round(records / seconds, 2),
            "perf/data_wait": round(wait, 4),
        }
        if tokens := self.ruler.tokens_per_record:
            rates["perf/tokens_per_s"] = round(records * tokens / seconds, 2)
        if self.flops_per_record and self.peak_flops:
            rates["perf/mfu"] = round(
                records * self.flops_per_record / seconds / self.peak_flops, 5
            )
        return rates

    def advice(self) -> str | None:
        if self.trained < _SECONDS_WORTH_ADVICE or self.waited < _HIGH_DATA_WAIT * self.trained:
            return None
        return (
            f"Training waited for data {self.waited / self.trained:.0%} of the time. "
            "`evenstep profile` with the same overrides says what to change."
        )
