"""What a job that shares its steps tells its sweep, in the sweep's folder `.sharing/`."""

from dataclasses import asdict, dataclass
from pathlib import Path

from evenstep.storage import DamagedFile, read_json, write_json

FORMAT = 1
FOLDER = ".sharing"


@dataclass(frozen=True)
class Handover:
    waiting: list[str]  # the folders of the jobs whose branch point is still to come
    notes: list[str]  # on what is not shared, and why

    @classmethod
    def read(cls, run: Path) -> "Handover | None":
        """None until the job has started."""
        try:
            content = read_json(_path(run), FORMAT)
        except DamagedFile:
            return None
        return cls(content["waiting"], content["notes"])

    def write(self, run: Path) -> None:
        _path(run).parent.mkdir(exist_ok=True)
        write_json(_path(run), {"format": FORMAT, **asdict(self)})


def _path(run: Path) -> Path:
    return run.parent / FOLDER / f"{run.name}.json"
