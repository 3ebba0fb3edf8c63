"""`logger=tensorboard`."""

from importlib.util import find_spec
from textwrap import indent
from typing import Any, Literal

import numpy as np
from PIL import Image

from evenstep.errors import missing_extra
from evenstep.tracking.logger import Logger, RunInfo
from evenstep.tracking.media import Media
from evenstep.tracking.metrics_file import Row


class TensorBoard(Logger):
    """Writes event files to the run's `tensorboard/` folder.

    Args:
        axis: What the curves' x axis counts.
    """

    def __init__(self, axis: Literal["step", "records"] = "records") -> None:
        if find_spec("tensorboard") is None:
            raise missing_extra("logger=tensorboard", "tensorboard")
        self.axis = axis

    def start(self, run: RunInfo) -> None:
        self.folder, self.resumed = run.folder.path / "tensorboard", run.step > 0
        self.writer: Any = None

    def log(self, row: Row) -> None:
        for name, value in row.items():
            if value is not None and name != self.axis:
                self._writer(row).add_scalar(name, value, row[self.axis])

    def log_media(self, media: Media) -> None:
        writer, at = self._writer(media.clock), media.clock[self.axis]
        if media.kind == "image":
            with Image.open(media.path) as image:
                writer.add_image(media.name, np.array(image.convert("RGB")), at, dataformats="HWC")
        else:  # indented, since TensorBoard would take it for Markdown
            writer.add_text(media.name, indent(media.path.read_text("utf-8"), "    "), at)

    def _writer(self, clock: Row) -> Any:
        if self.writer is None:
            from torch.utils.tensorboard import SummaryWriter

            # Hides the points that an earlier attempt wrote after its last checkpoint.
            purge = clock[self.axis] if self.resumed else None
            self.writer = SummaryWriter(str(self.folder), purge_step=purge, flush_secs=10)
        return self.writer

    def finish(self, summary: dict[str, Any]) -> None:
        if self.writer is not None:
            self.writer.close()
