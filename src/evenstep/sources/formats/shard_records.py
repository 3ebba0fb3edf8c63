"""Pairs the images and labels of a shard, and counts what is left over."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from evenstep.errors import UserError
from evenstep.refusals import refuse
from evenstep.sources.advice import listed, setting
from evenstep.sources.decoding import SUFFIXES, Unreadable, decode
from evenstep.sources.formats.shard_members import Member, has_ending, member_groups
from evenstep.sources.split_names import split_of_word

_IMAGE_SUFFIXES = [suffix[1:] for suffix in SUFFIXES]
_LABEL_SUFFIXES = ["cls", "label", "json", "txt"]  # in order of priority
_JSON_FIELDS = ("label", "cls", "class")

Groups = list[tuple[int, list[Member]]]


@dataclass(frozen=True)
class MemberKeys:
    """The `dataset` keys that choose a record's members. `tar_shards` describes them."""

    images: list[str]
    label: str | None
    label_field: str | None


class Pairing:
    """Pairs the members of one split's shards, as `keys` say."""

    def __init__(self, keys: MemberKeys) -> None:
        self.keys = keys
        self.image_endings = keys.images or _IMAGE_SUFFIXES
        self.label_endings = [keys.label] if keys.label else _LABEL_SUFFIXES
        if keys.label_field and not keys.label:
            self.label_endings = ["json"]
        self.image_kinds: Counter[str] = Counter()
        self.label_kinds: Counter[str] = Counter()
        self.left_out: Counter[str] = Counter()
        self.outranked: set[str] = set()  # kinds of label that lost to another in some record
        self.unlabelled: list[str] = []
        self.imageless: list[str] = []
        self.label_advice = ""
        self.unknown_images: set[str] = set()  # suffixes of the records that are `imageless`
        self.splits: dict[str, str] = {}  # for each that a JSON member names, the first to do so
        self._probed: dict[str, bool] = {}

    def groups(self, path: Path) -> Groups:
        return member_groups(path, self.label_endings, self._is_image)

    def records(self, path: Path, groups: Groups) -> list[tuple[Member, str]]:
        """Each record's image and label, by name. A key's second use follows every first use."""
        found = [
            ((use, image.stem), image, label)
            for use, members in groups
            for image, label in self._pair(path, members)
        ]
        return [(image, label) for _, image, label in sorted(found, key=lambda each: each[0])]

    def check_labels_are_of_one_kind(self) -> None:
        """Refuses a member that is passed over in one record, and is the label of another."""
        if mixed := self.outranked & {kind.split()[0] for kind in self.label_kinds}:
            kinds = sorted({kind.split()[0] for kind in self.label_kinds}, key=mixed.__contains__)
            raise UserError(
                f"the shards' labels are in .{kinds[0]} members, but some records have only "
                f".{min(mixed)}.\nChoose one, as in {setting('dataset.label_member', kinds[0])} "
                "dataset.skip_unreadable=true, which leaves out the records without it."
            )

    def check_are_of_one_split(self) -> None:
        if len(self.splits) > 1:
            refuse(
                "splits",
                f"{listed(self.splits.values())} have different values of `split`, but would be "
                "read as one split.\nPack each split into shards of its own.",
            )

    def _is_image(self, member: Member) -> bool:
        return has_ending(member.field, self.image_endings)

    def _pair(self, path: Path, members: list[Member]) -> list[tuple[Member, str]]:
        """`a.1.jpg` goes with `a.1.cls`; failing that, as in WebDataset, with `a.cls`."""
        images = [member for member in members if self._is_image(member)]
        texts = [m for m in members if has_ending(m.field, self.label_endings) and m not in images]
        labels = {m: label for m in texts if (label := self._label(m, f"{path}/{m.name}"))}
        stems = {image.stem for image in images} & {member.stem for member in labels}
        records = [
            ([m for m in images if m.stem == stem], [m for m in labels if m.stem == stem])
            for stem in sorted(stems)
        ]
        # Beside `a.jpg` and `a.cls`, an image such as `a.mask.png` is a further field.
        loose = [] if members[0].key in stems else [m for m in images if m.stem not in stems]
        # Where others pair by their whole names, `a.2.jpg` does not go with a spare `a.3.cls`.
        spare = [m for m in labels if m.stem not in stems and (not stems or m.stem == m.key)]
        if loose and spare:
            unknown = [] if self.keys.images else [m for m in members if m not in images + texts]
            records.append((loose + [m for m in unknown if self._decodes(path, m)], spare))
            loose = []
        pairs, used = [], set()
        for candidates, sources in records:
            image, source = self._one_image(path, candidates), self._one_label(path, sources)
            pairs.append((image, labels[source][0]))
            used |= {image, source}
            self.image_kinds[image.field if len(images) > len(records) else image.suffix] += 1
            self.label_kinds[f"{source.suffix} {labels[source][1]}".strip()] += 1
        rest = [member for member in members if member not in used]
        if loose:
            self._no_label(path, loose, rest)
        elif not images and labels and len(rest) > len(texts) and not self.keys.images:
            self._no_image(path, [member for member in rest if member not in texts])
        else:
            self.left_out.update(m.field if len(m.field) < 16 else m.suffix for m in rest)
        return pairs

    def _one_image(self, path: Path, images: list[Member]) -> Member:
        if len(images) > 1:
            # `png` means `a.png` sooner than `a.mask.png`.
            exact = [image for image in images if image.field.lower() in self.keys.images]
            if len(exact) == 1:
                return exact[0]
            choices = (setting("dataset.image_member", image.field) for image in images[:4])
            raise UserError(
                f"{path} has several images in one record: {listed(m.name for m in images)}.\n"
                f"Choose the input: {' or '.join(choices)}."
            )
        return images[0]

    def _one_label(self, path: Path, members: list[Member]) -> Member:
        if exact := [member for member in members if member.field.lower() == self.keys.label]:
            return exact[0]
        best = next(e for e in self.label_endings if any(has_ending(m.field, [e]) for m in members))
        chosen = [member for member in members if has_ending(member.field, [best])]
        if len(chosen) > 1:
            choices = (setting("dataset.label_member", member.field) for member in chosen)
            raise UserError(
                f"{path} has several labels in one record: {listed(m.name for m in chosen)}.\n"
                f"Choose one: {' or '.join(choices)}."
            )
        self.outranked.update(member.suffix for member in members if member is not chosen[0])
        return chosen[0]

    def _label(self, member: Member, name: str) -> tuple[str, str] | None:
        """The label in a member, and the JSON field that held it."""
        try:
            text = member.content.decode("utf-8-sig").strip()
            if "\0" in text:
                raise ValueError("it is not UTF-8 text")
            if member.suffix != "json":
                return (text, "") if text else None
            fields = json.loads(text)
        except ValueError as error:
            raise UserError(f"{name} cannot be read as a label: {error}.") from error
        if isinstance(fields, dict) and (split := split_of_word(str(fields.get("split")))):
            self.splits.setdefault(split, name)
        wanted = [self.keys.label_field] if self.keys.label_field else _JSON_FIELDS
        for key in wanted if isinstance(fields, dict) else ():
            if fields.get(key) not in (None, ""):
                return str(fields[key]), f"(`{key}`)"
        return None

    def _no_label(self, path: Path, images: list[Member], members: list[Member]) -> None:
        self.unlabelled += [f"{path}/{image.name}" for image in images]
        for member in () if self.label_advice else members:
            fields = json.loads(member.content.decode("utf-8-sig")) if _is_json(member) else None
            if isinstance(fields, dict) and fields:
                choices = (setting("dataset.label_field", name) for name in list(fields)[:8])
                self.label_advice = f"If its JSON holds the label, set {' or '.join(choices)}."
            elif member.suffix not in _IMAGE_SUFFIXES and member.size and not self.label_advice:
                choice = setting("dataset.label_member", member.field)
                self.label_advice = f"If {member.name} holds the label as text, set {choice}."

    def _no_image(self, path: Path, unknown: list[Member]) -> None:
        self.imageless.append(f"{path}/{unknown[0].name}")
        self.unknown_images |= {member.suffix for member in unknown if self._decodes(path, member)}

    def _decodes(self, path: Path, member: Member) -> bool:
        """Whether members with this one's suffix are images, judging by the first of them."""
        if member.suffix not in self._probed:
            with path.open("rb") as file:
                file.seek(member.offset)
                try:
                    self._probed[member.suffix] = bool(decode(file.read(member.size), member.name))
                except Unreadable:
                    self._probed[member.suffix] = False
        return self._probed[member.suffix]


def _is_json(member: Member) -> bool:
    return member.suffix == "json" and bool(member.content)
