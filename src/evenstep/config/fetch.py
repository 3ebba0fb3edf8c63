"""A mirror's URL in place of a run's folder: a copy on this disk, which is only read."""

import json
from pathlib import Path

from filelock import FileLock

from evenstep.cache import cache_path
from evenstep.errors import UserError
from evenstep.storage import remove_partial_files, write_json
from evenstep.stores.url import check_url
from evenstep.tracking.mirror import download, mirrored_files, read_claim

FORMAT = 1
_CONFIG = ("config.yaml", "run.json")


def fetch_run(text: str, only_config: bool, folder: Path | None) -> Path:
    """Into `folder`, or else into the cache. It fetches only what has changed since last time."""
    url = check_url("RUN", text)
    files = {name: list(stamp) for name, stamp in mirrored_files(url).items()}
    if read_claim(url) is None or not files.keys() >= {*_CONFIG}:
        raise UserError(f"{url} is not the mirror of a run that has saved. Check the URL.")
    folder = folder or cache_path(f"run-v{FORMAT}", str(url))
    record = folder / ".fetched"
    if not record.exists() and any(each.name[0] != "." for each in folder.glob("*")):
        raise UserError(f"{folder} is not empty. Use another hydra.run.dir, or none.")
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".fetching"):  # the node's other ranks wait here
        if not record.exists():
            write_json(record, {"format": FORMAT, "url": str(url), "files": {}})
        known = json.loads(record.read_bytes())
        if known["url"] != str(url) or (folder / ".lock").exists():
            raise UserError(f"{folder} holds another copy of a run. Use another hydra.run.dir.")
        remove_partial_files(folder, "**/")
        held = known["files"]
        for name in held.keys() - files.keys():
            (folder / name).unlink(missing_ok=True)
        wanted = files.keys() & {*_CONFIG, "plan.json"} if only_config else files
        names = [n for n in wanted if held.get(n) != files[n] or not (folder / n).exists()]
        download(url, folder, names)
        held = {name: files[name] if name in names else held.get(name) for name in files}
        write_json(record, known | {"files": held})
    return folder
