"""Puts an export into `--out`: only once it is whole, and over nothing but an earlier export."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from evenstep.errors import UserError
from evenstep.storage import DamagedFile, read_json, remove_partial_files, staging, write_json

FORMAT = 1
_RECORD = "model.json"
# An earlier release's export does not list its files.
_UNLISTED = (
    *("model*.safetensors*", "model.onnx", "model.json", "classes.json", "preprocessing.json"),
    *("config.json", "generation_config.json", "tokenizer*", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.*", "merges.txt", "*.model", "chat_template.jinja"),
)


@contextmanager
def exporting(out: Path, record: dict[str, Any]) -> Iterator[Path]:
    """Gives the folder to write to. `record` goes into `model.json`, with the `files` added."""
    is_new = not out.exists()
    try:
        remove_partial_files(out)
        with staging(out) as stage:
            yield stage
            record["files"] = sorted([_RECORD, *(path.name for path in stage.iterdir())])
            write_json(stage / _RECORD, {"format": FORMAT, **record})
            _move_in(stage, out, record["files"])
    except (OSError, SafetensorError) as error:
        raise UserError(f"--out {out} cannot be written: {error}") from error
    finally:
        if is_new:
            with suppress(OSError):
                out.rmdir()


def _move_in(stage: Path, out: Path, names: list[str]) -> None:
    earlier, is_listed = _earlier_files(out)
    for name in names:
        if (out / name).exists() and name not in earlier:
            raise UserError(
                f"{out / name} is not from an export, and would be replaced.\nUse another --out."
            )
    # Such as weights of another format, which a reader might prefer to the new ones.
    for name in earlier:
        is_outdated = name not in names and (is_listed or name.startswith("model"))
        if (out / name).is_dir() and (is_outdated or name in names):
            shutil.rmtree(out / name)
        elif is_outdated:
            (out / name).unlink()
    for name in sorted(names, key=lambda name: name != _RECORD):  # it says whose the others are
        (stage / name).replace(out / name)


def _earlier_files(out: Path) -> tuple[list[str], bool]:
    """Those of the export that is there, and whether it lists them itself."""
    present = [path.name for path in out.iterdir()]
    with suppress(DamagedFile):
        record = read_json(out / _RECORD, FORMAT)
        if "files" in record:
            return [name for name in present if name in record["files"]], True
        if "checkpoint" in record:
            return [name for name in present if any(fnmatch(name, p) for p in _UNLISTED)], False
    return [], True
