"""`loader=dali`: NVIDIA DALI decodes, while evenstep decides the order and the crops."""

import io
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from evenstep.augment import CropFlip, Normalize, ResizedCrop
from evenstep.errors import UserError, missing_extra
from evenstep.loaders.base import Loaded, Loader
from evenstep.loaders.feed import Feed, check_counts
from evenstep.loaders.threads import Threads, default_threads
from evenstep.samplers.stream import MicroBatch
from evenstep.sources.arrays import ArrayDataset, as_tensor, widened
from evenstep.sources.decoding import decode
from evenstep.sources.image_files import ImageFiles
from evenstep.sources.jpeg import plain_jpeg_size


class _Source:
    """DALI iterates it anew after a reset, by when it has the next pass's inputs."""

    inputs: Iterator[list[Any]]

    def __iter__(self) -> Iterator[list[Any]]:
        yield from self.inputs


class Dali(Loader):
    """Decodes, crops and normalizes the built-in image datasets with DALI, on the GPU if in use.

    Args:
        feed: The dataset, with its augmentation and device.
        local_ranks: How many ranks share this machine's cores.
        workers: DALI threads per rank. None chooses from the number of cores.
        prefetch: How many micro-batches to load ahead.
    """

    def __init__(
        self, feed: Feed, local_ranks: int = 1, workers: int | None = None, prefetch: int = 2
    ) -> None:
        if find_spec("nvidia") is None or find_spec("nvidia.dali") is None:
            raise missing_extra("loader=dali", "dali")
        self.has_files = feed.is_plain(ImageFiles)
        has_arrays = (
            feed.is_plain(ArrayDataset)
            and feed.source.holds_images
            and feed.source.targets.ndim < 3
        )
        is_known = type(feed.image_augment) in (Normalize, CropFlip, ResizedCrop)
        if not ((self.has_files or has_arrays) and is_known and feed.collate is None):
            raise UserError(
                "loader=dali takes the built-in image datasets, with augment=imagenet, crop_flip "
                "or normalize, or mixup on top of one.\nUse loader=workers."
            )
        if any(getattr(feed.image_augment, key, None) for key in ("policy", "erasing")):
            raise UserError("loader=dali has no augment.policy or erasing.\nUse loader=threads.")
        workers = default_threads(local_ranks) if workers is None else workers
        check_counts(workers, prefetch)
        self.feed, self.workers, self.prefetch = feed, max(workers, 1), prefetch
        self.augment: Any = feed.image_augment
        self._idle: tuple[Any, _Source] | None = None
        self.resizes = type(self.augment) is ResizedCrop
        self.description = f"dali ({self.workers} thread(s) per rank, on the {feed.device.type})"

    def batches(self, micro_batches: Iterable[MicroBatch]) -> Iterator[Loaded]:
        if not self.feed.training:  # DALI's pixels differ a little from those of an export's user
            yield from Threads(self.feed, 1, self.workers, self.prefetch).batches(micro_batches)
            return
        pending: deque[MicroBatch] = deque()
        # A pass that ran to its end leaves its pipeline for the next one.
        (pipeline, source), self._idle = self._idle or (None, _Source()), None
        source.inputs = self._read_ahead(self.feed.reading_ahead(micro_batches), pending)
        if pipeline is None:
            pipeline = self._pipeline(source)
        else:
            pipeline.reset()
        while True:
            try:
                images = torch.from_dlpack(pipeline.run()[0].as_tensor())
            except StopIteration:
                self._idle = pipeline, source
                return
            except RuntimeError:
                for micro_batch in pending:  # reread without DALI, to name the bad record
                    self.feed.read(micro_batch)
                raise
            micro_batch = pending.popleft()
            labels = self.feed.source.targets[self.feed.in_source(micro_batch.records)]
            batch = [images, widened(as_tensor(labels))]
            yield self.feed.deliver(batch, micro_batch, augmented=True)

    def close(self) -> None:
        self._idle = None

    def _read_ahead(
        self, micro_batches: Iterable[MicroBatch], pending: deque[MicroBatch]
    ) -> Iterator[list[Any]]:
        """In threads, since DALI calls its source on the thread that trains."""
        reads: deque[Future[list[Any]]] = deque()
        with ThreadPoolExecutor(self.prefetch, "evenstep-reader") as pool:
            for micro_batch in micro_batches:
                pending.append(micro_batch)
                reads.append(pool.submit(self._inputs, micro_batch))
                if len(reads) > self.prefetch:
                    yield reads.popleft().result()
            while reads:
                yield reads.popleft().result()

    def _inputs(self, micro_batch: MicroBatch) -> list[Any]:
        """The images, and for each the corner and shape of its crop, its flip and any new size."""
        feed, augment, positions = self.feed, self.augment, micro_batch.positions
        place = feed.place(positions, micro_batch.batch_start)
        images, shapes = zip(*map(self._image, micro_batch.records.tolist()), strict=True)
        if self.resizes:
            places = (feed.place(range(at, at + 1), micro_batch.batch_start) for at in positions)
            windows = np.array([augment.window(*s, p) for s, p in zip(shapes, places, strict=True)])
        else:
            moves = augment.moves(place)
            windows = np.hstack([moves[:, :2], np.array(shapes), moves[:, 2:]])
        columns = windows[:, :2], windows[:, 2:4], windows[:, 4]
        inputs = [list(images), *(column.astype(np.int32, order="C") for column in columns)]
        if self.resizes:
            inputs.append(np.full((len(images), 2), augment.size_at(place), np.float32))
        return inputs

    def _image(self, record: int) -> tuple[np.ndarray, tuple[int, ...]]:
        source, row = self.feed.source, int(self.feed.in_source(record))  # type: ignore[arg-type]
        if not self.has_files:
            return np.array(source.x[row].transpose(1, 2, 0), order="C"), source.x.shape[2:]
        try:
            content = source.encoded(row)
            if (shape := plain_jpeg_size(content)) is None:
                image = decode(content, source.name_of(row))
                image.save(plain := io.BytesIO(), "BMP")
                content, shape = plain.getvalue(), (image.height, image.width)
        except UserError as error:
            raise self.feed.record_error(record, error) from error
        return np.frombuffer(content, np.uint8), shape

    def _pipeline(self, inputs: _Source) -> Any:
        from nvidia.dali import Pipeline, fn, types

        device = self.feed.device
        on_gpu, channels = (
            device.type == "cuda",
            3 if self.has_files else self.feed.source.x.shape[1],
        )
        mean, std = self.augment.mean_and_std(channels, torch.device("cpu"))
        pipeline = Pipeline(
            self.feed.largest_batch,
            self.workers,
            (device.index or 0) if on_gpu else None,
            prefetch_queue_depth=self.prefetch,
            exec_dynamic=True,  # DALI then does not reuse its outputs, so they need no copy
        )
        with pipeline:
            count, layouts = 4 + self.resizes, ["" if self.has_files else "HWC"]
            images, corners, shapes, flips, *size = fn.external_source(
                inputs, count, layout=layouts, cycle="raise"
            )
            window = {"start": corners, "shape": shapes, "axes": [0, 1]}
            # Without it a GPU upsamples colours otherwise than every CPU decoder.
            decoding = {"device": "mixed" if on_gpu else "cpu", "jpeg_fancy_upsampling": True}
            if self.has_files and self.resizes:
                images = fn.decoders.image_slice(images, **decoding, **window)
            else:
                if self.has_files:
                    images = fn.decoders.image(images, **decoding)
                images = images.gpu() if on_gpu else images
                images = fn.slice(images, out_of_bounds_policy="pad", **window)
            if self.resizes:
                is_cubic = self.augment.interpolation == "bicubic"
                kind = types.INTERP_CUBIC if is_cubic else types.INTERP_LINEAR
                images = fn.resize(images, size=size[0], interp_type=kind, antialias=True)
            scaled = {
                "mean": (255 * mean).flatten().tolist(),
                "std": (255 * std).flatten().tolist(),
            }
            pipeline.set_outputs(fn.crop_mirror_normalize(images, mirror=flips, **scaled))
        pipeline.build()
        return pipeline
