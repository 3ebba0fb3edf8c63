"""`loader=threads`: loads photos in threads. Decoding, resizing and the kernel release the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch

from evenstep.augment.resized_crop import ResizedCrop, Window
from evenstep.errors import UserError, require_at_least
from evenstep.loaders.base import Loaded, Loader
from evenstep.loaders.buffers import Buffers
from evenstep.loaders.decoded_cache import DecodedCache
from evenstep.loaders.feed import Feed, check_counts, usable_cores
from evenstep.samplers.stream import MicroBatch
from evenstep.sources.arrays import ArrayDataset
from evenstep.sources.decoding import decode
from evenstep.sources.image_files import ImageFiles
from evenstep.sources.jpeg import decode_top, plain_jpeg_size
from evenstep.thread_pools import pool_for_torch

_MAX_THREADS = 16  # more would only queue for the GIL
_RECORDS_PER_TASK = 4
_FIRST = np.zeros(1, np.int64)
_MOVES = np.array([[[0, 0, 0]], [[0, 0, 1]]], np.int64)  # not flipped, and flipped

# A micro-batch's futures, and the function that returns it once they are done.
_Pending = tuple[list[Future[None]], Callable[[], Loaded]]


def default_threads(local_ranks: int) -> int:
    return max(1, min(_MAX_THREADS, usable_cores() // local_ranks))


def crops_photos(feed: Feed) -> bool:
    is_recipe = type(feed.image_augment) is ResizedCrop and feed.collate is None
    return is_recipe and feed.is_plain(ImageFiles)


class Threads(Loader):
    """Decodes the built-in datasets in a thread pool, which also crops under `augment=imagenet`.

    Args:
        feed: The dataset, with its augmentation and device.
        local_ranks: How many ranks share this machine's cores.
        workers: Threads per rank. None chooses from the number of cores.
        prefetch: How many micro-batches to load ahead.
        cache: Cache decoded photos on disk, shrunk to this short side in pixels. None is off.
    """

    def __init__(
        self,
        feed: Feed,
        local_ranks: int = 1,
        workers: int | None = None,
        prefetch: int = 2,
        cache: int | None = None,
    ) -> None:
        if not feed.is_plain(ImageFiles, ArrayDataset):
            raise UserError(
                "loader=threads reads only the built-in datasets, since threads would mix up the "
                f"random draws of a {type(feed.source).__name__}.\nUse loader=workers."
            )
        workers = default_threads(local_ranks) if workers is None else workers
        check_counts(workers, prefetch)
        if cache is not None:
            require_at_least("loader.cache", cache, 8)
            if not crops_photos(feed):
                raise UserError(
                    "loader.cache needs image files and augment=imagenet. Set it to null."
                )
        self.feed, self.workers, self.prefetch = feed, max(workers, 1), prefetch
        # Scores and predictions come from the pixels that an export's user will have.
        self.cache_side = cache if feed.training else None
        self._buffers = Buffers()
        cached = f", from a cache of short side {cache}" if cache else ""
        self.description = f"threads ({self.workers} per rank{cached})"

    def notes(self) -> list[str]:
        lossy = f"Training crops are cut from copies of short side {self.cache_side}."
        return [lossy] if self.cache_side else []

    def prepare(self) -> None:
        _ = self._cache

    def batches(self, micro_batches: Iterable[MicroBatch]) -> Iterator[Loaded]:
        start = self._start_crops if crops_photos(self.feed) else self._start_items
        self.prepare()
        if self._cache is None:
            micro_batches = self.feed.reading_ahead(micro_batches)
        pool = pool_for_torch(self.workers, "evenstep-loader")
        pending: deque[_Pending] = deque()
        try:
            for micro_batch in micro_batches:
                pending.append(start(micro_batch, pool))
                if len(pending) > self.prefetch:
                    yield _finished(pending.popleft())
            while pending:
                yield _finished(pending.popleft())
        finally:
            pool.shutdown(cancel_futures=True)

    def close(self) -> None:
        vars(self).pop("_cache", None)
        self._buffers = Buffers()

    @cached_property
    def _cache(self) -> DecodedCache | None:
        return None if self.cache_side is None else DecodedCache(self.feed.source, self.cache_side)

    def _submit(
        self, micro_batch: MicroBatch, pool: ThreadPoolExecutor, load: Callable[[int], None]
    ) -> list[Future[None]]:
        def task(slots: range) -> None:
            for slot in slots:
                try:
                    load(slot)
                except Exception as error:
                    raise self.feed.record_error(int(micro_batch.records[slot]), error) from error

        slots = range(len(micro_batch.positions))
        return [
            pool.submit(task, slots[at : at + _RECORDS_PER_TASK])
            for at in slots[::_RECORDS_PER_TASK]
        ]

    def _start_items(self, micro_batch: MicroBatch, pool: ThreadPoolExecutor) -> _Pending:
        feed, records = self.feed, micro_batch.records.tolist()
        items: list[Any] = [None] * len(records)

        def load(slot: int) -> None:
            items[slot] = feed.item(records[slot])

        def finish() -> Loaded:
            in_order = iter(items)
            return feed.deliver(feed.read(micro_batch, lambda _: next(in_order)), micro_batch)

        return self._submit(micro_batch, pool, load), finish

    def _start_crops(self, micro_batch: MicroBatch, pool: ThreadPoolExecutor) -> _Pending:
        from evenstep.loaders.kernel import gather  # numba takes a moment to import

        feed, positions = self.feed, micro_batch.positions
        augment = cast(ResizedCrop, feed.image_augment)
        records = feed.in_source(micro_batch.records)
        size = augment.size_at(feed.place(positions, micro_batch.batch_start))
        shape, on_cpu = (len(records), 3, size, size), feed.device.type == "cpu"
        if on_cpu:  # there is no transfer to keep small, so the threads normalize too
            images = self._buffers.floats(shape)
        else:
            images = torch.empty(shape, dtype=torch.uint8, pin_memory=feed.device.type == "cuda")
        out = images.numpy()

        def load(slot: int) -> None:
            place = feed.place(positions[slot : slot + 1], micro_batch.batch_start)
            crop, flipped = self._crop(
                int(records[slot]), lambda h, w: augment.window(h, w, place), size
            )
            pixels = augment.resized(torch.from_numpy(crop).permute(2, 0, 1), size).numpy()
            if augment.has_policy_at(place):
                pixels, flipped = augment.with_policy(pixels, flipped, place), False
            if on_cpu:
                moves = _MOVES[int(flipped)]
                gather(pixels[None], _FIRST, moves, augment.scaling(3), out[slot : slot + 1])
                augment.erase(out[slot : slot + 1], place)
            else:
                out[slot] = pixels[:, :, ::-1] if flipped else pixels

        def finish() -> Loaded:
            batch = [images, torch.from_numpy(feed.source.targets[records])]
            return feed.deliver(batch, micro_batch, augmented=on_cpu)

        return self._submit(micro_batch, pool, load), finish

    def _crop(
        self, record: int, choose: Callable[[int, int], Window], size: int
    ) -> tuple[np.ndarray, bool]:
        if self._cache is not None:
            pixels, original = self._cache[record]
            window = choose(*original)
            return _cut(pixels, window, *np.divide(pixels.shape[:2], original)), window.flipped
        content = self.feed.source.encoded(record)
        if (found := plain_jpeg_size(content)) is not None:
            window = choose(*found)
            # Decode at 1/2, 1/4 or 1/8 scale, which is faster, if the crop still covers `size`.
            shrink = max(n for n in (1, 2, 4, 8) if n == 1 or min(window[2:4]) >= n * size)
            shrink = shrink if self.feed.training else 1
            with suppress(ValueError):  # a damaged file falls through to `decode`
                pixels = decode_top(content, found, window.top + window.height, shrink)
                return _cut(pixels, window, 1 / shrink, 1 / shrink), window.flipped
        pixels = np.asarray(decode(content, self.feed.source.name_of(record)))
        window = choose(*pixels.shape[:2])
        return _cut(pixels, window, 1, 1), window.flipped


def _cut(pixels: np.ndarray, window: Window, down: float, across: float) -> np.ndarray:
    """Crops the window from a copy of its image that was scaled by `down` and `across`."""

    def span(start: int, length: int, scale: float, most: int) -> slice:
        first = min(round(start * scale), most - 1)
        return slice(first, max(round((start + length) * scale), first + 1))

    rows = span(window.top, window.height, down, pixels.shape[0])
    return pixels[rows, span(window.left, window.width, across, pixels.shape[1])].copy()


def _finished(pending: _Pending) -> Loaded:
    tasks, finish = pending
    for task in tasks:
        task.result()
    return finish()
