"""Decides which column of a manifest is the path, the label, the weight and the split."""

from dataclasses import dataclass
from pathlib import Path

from evenstep.errors import UserError
from evenstep.sources.advice import listed, setting
from evenstep.sources.decoding import SUFFIXES
from evenstep.sources.formats.tables import (
    Columns,
    NoHeader,
    Table,
    TableOptions,
    read_table,
    simplified,
)

PATH_HEADINGS = ("path", "filepath", "imagepath", "file", "filename", "image")
LABEL_HEADINGS = ("label", "class", "classname", "category", "target")
_HEADINGS = {
    "path": (*PATH_HEADINGS, "imagename", "imageid", "img", "id"),
    "label": (*LABEL_HEADINGS, "labels"),
    "weight": ("weight", "weights"),
    "split": ("split",),
}


@dataclass(frozen=True)
class ColumnKeys:
    """The `dataset` keys that say how to read a table. `manifest` describes them."""

    path: str | None
    labels: list[str]
    weight: str | bool | None
    split: str | bool | None
    group: str | None
    options: TableOptions

    @property
    def label_names(self) -> list[str]:
        """What `Table.names` calls the label columns."""
        return [f"label {each}" for each in self.labels] if len(self.labels) > 1 else ["label"]

    def open(self, path: Path) -> Table:
        """Reads the header of the table at `path`, or advises the keys that it needs."""
        named = self._named()
        required = list(dict.fromkeys(["path", *self.label_names, *named]))
        try:
            table = read_table(path, self._columns(), required, self._headings, self.options)
        except NoHeader as error:
            raise NoHeader(f"{error}\n{self._advice(error.cells)}", error.cells) from error
        chosen = [name for name in table.names if name and name not in named]
        if table.others() or any(simplified(table.heading(name)) != name for name in chosen):
            roles = [f"{name} is `{table.heading(name)}`" for name in chosen]
            if others := table.others().values():
                roles.append(f"left out: {listed(others)}")
            table.notes.append(f"Columns of {path.name}: {'; '.join(roles)}.")
        return table

    def lacks_only_labels(self, headings: list[str]) -> bool:
        columns, own = self._columns(), set(map(simplified, headings))
        has_labels = any(own.intersection(columns[name]) for name in self.label_names)
        return not has_labels and bool(own.intersection(columns["path"]))

    def _named(self) -> dict[str, str]:
        keys = {"path": self.path, "weight": self.weight, "split": self.split, "group": self.group}
        keys |= dict(zip(self.label_names, self.labels, strict=False))
        return {name: simplified(key) for name, key in keys.items() if isinstance(key, str)}

    def _columns(self) -> Columns:
        named = self._named()
        if len(set(named.values())) < max(len(named), len(self.labels)):
            raise UserError("the dataset.*_column keys name one column twice. Name each once.")
        unread = {"weight": self.weight is False, "split": self.split is False}
        unread["label"] = bool(self.labels)
        usual = {
            name: [heading for heading in known if heading not in named.values()] or [""]
            for name, known in _HEADINGS.items()
            if not unread.get(name)
        }
        return usual | {name: [heading] for name, heading in named.items()}

    def _headings(self, cells: list[str]) -> list[str] | None:
        if self.options.header is not None:
            return self.options.header if len(cells) == len(self.options.header) else None
        is_data = len(cells) == 2 and cells[0].lower().endswith(SUFFIXES)
        return ["path", "label"] if is_data else None

    def _advice(self, cells: list[str]) -> str:
        row = f"It has {len(cells)} column(s): {listed(cells, 12)}."
        if len(cells) < 2:
            return f"{row} A manifest needs a path and a label in each row."
        if self.options.header is not None:
            return f"{row} Give dataset.header a name for each, with the path's and the label's."
        images = [n for n, cell in enumerate(cells) if cell.lower().endswith(SUFFIXES)]
        header = [f"column{n + 1}" for n in range(len(cells))]
        at = images[0] if images else 0
        header[at], header[1 if at == 0 else 0] = "path", "label"
        no_header = f"name its columns in order, as in {setting('dataset.header', header)}."
        if images:
            return f"{row} That is no header, so {no_header}"
        known = [cell for cell in cells if simplified(cell) in _HEADINGS["path"]]
        path = known[0] if known else cells[0]
        label = next(cell for cell in reversed(cells) if cell != path or len(set(cells)) == 1)
        keys = f"{setting('dataset.path_column', path)} {setting('dataset.label_column', label)}"
        return f"{row} Choose from them, as in {keys}. If that is no header, {no_header}"
