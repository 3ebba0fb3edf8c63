"""A user's datasets, batches and augmentations reach the task whole, and repeat."""

import collections
import dataclasses
import random
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DistributedSampler, RandomSampler, TensorDataset, default_collate
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from evenstep import Steps, UserError
from evenstep.augment import Augment, CropFlip, Mix, Normalize, ResizedCrop, Transforms
from evenstep.containers import to_device
from evenstep.loaders import Memory, Threads, auto, in_workers
from evenstep.samplers import Sequential, Shuffle
from evenstep.sources import ArrayDataset, image_folder
from support.files import class_folders, encoded, photo, put
from support.runs import summary
from toys.own import Blobs, own

AS_IT_IS = {"mean": [0.0], "std": [1.0]}


def first_batch(dataset, size=8, **options):
    options = {"workers": 0, "sampler": Sequential(len(dataset))} | options
    return next(iter(Steps(dataset, size, "1batch", **options)))


# Masks and boxes


class Segments:
    """A bright corner, with its mask in some form."""

    def __init__(self, wrap):
        self.wrap = wrap

    def __len__(self):
        return 16

    def __getitem__(self, record):
        mask = torch.zeros(10, 12, dtype=torch.uint8)
        mask[:3, : 1 + record % 4] = 1
        return self.wrap(mask.float()[None], mask)


FORMS = {
    "Mask": (lambda image, mask: (image, tv_tensors.Mask(mask)), lambda batch: batch),
    "tensor": (lambda image, mask: (image, mask.long()), lambda batch: batch),
    "PIL": (lambda image, mask: (image, Image.fromarray(mask.numpy())), lambda batch: batch),
    "dict": (
        lambda image, mask: {"y": {"m": mask.numpy()}, "image": image},
        lambda b: (b["image"], b["y"]["m"]),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_transforms_move_an_image_and_its_mask_together(form):
    wrap, unwrap = FORMS[form]
    steps = [v2.RandomHorizontalFlip(), v2.RandomCrop(10, padding=2), v1.Lambda(lambda x: x * 2)]
    images, masks = unwrap(first_batch(Segments(wrap), 16, augment=Transforms(steps, **AS_IT_IS)))
    assert images[:, 0].equal(2 * masks.float()) and masks[:, :, -1].any() and masks[:, :, 0].any()


def test_boxes_move_too_and_plain_ones_are_refused():
    def with_boxes(make):
        return Segments(lambda image, _: (image, {"boxes": make(torch.tensor([[0, 0, 2, 3]]))}))

    flip = Transforms([v2.RandomHorizontalFlip(p=1)], **AS_IT_IS)
    wrapped = with_boxes(lambda b: tv_tensors.BoundingBoxes(b, format="XYXY", canvas_size=(10, 12)))
    assert first_batch(wrapped, augment=flip)[1]["boxes"][0].tolist() == [[10, 0, 12, 3]]
    with pytest.raises(UserError, match="BoundingBoxes"):
        first_batch(with_boxes(lambda b: b), augment=flip)


@pytest.mark.parametrize(
    "augment",
    [
        CropFlip(),
        ResizedCrop(8),
        Mix(Normalize(), 2),
        Transforms([v1.RandomHorizontalFlip()]),
        Transforms([v2.TrivialAugmentWide()]),
    ],
)
@pytest.mark.parametrize("kind", ["arrays", "own"])
def test_an_augmentation_that_would_leave_the_mask_behind_is_refused(augment, kind):
    arrays = ArrayDataset(np.zeros((8, 10, 12), np.uint8), np.zeros((8, 10, 12), np.int64))
    with pytest.raises(UserError, match=r"augment.masks=false|transforms.v2"):
        first_batch(arrays if kind == "arrays" else Segments(FORMS["tensor"][0]), augment=augment)


def test_masks_false_leaves_an_array_of_the_images_size_alone():
    dataset, flip = Segments(FORMS["tensor"][0]), [v2.RandomHorizontalFlip(p=1)]
    images, masks = first_batch(dataset, augment=Transforms(flip, masks=False, **AS_IT_IS))
    assert images[:, 0].flip(2).equal(masks.float())


class Invert(Augment):
    def record(self, item, place):
        return 1 - item[0], item[1]


class InvertThenNormalize(Normalize):
    def record(self, item, place):
        return 255 - item[0], item[1]


@pytest.mark.parametrize("loader", [auto, Memory, Threads, in_workers])
@pytest.mark.parametrize("augment", [Invert(), InvertThenNormalize(**AS_IT_IS)])
def test_an_overridden_record_is_called_under_every_loader(loader, augment):
    black = ArrayDataset(np.zeros((8, 4, 4), np.uint8), np.zeros(8, np.int64))
    assert first_batch(black, augment=augment, loader=loader)[0].eq(1).all()


@pytest.mark.parametrize("size", [(2, 2), (5, 1), (5, 2), (1, 5), (3, 3)])
def test_an_image_of_a_few_pixels_is_read_right(size):
    image = photo(0, size)
    put("photos/a/0.png", encoded(image, "PNG")), put("photos/b/0.png", encoded(image, "PNG"))
    assert image_folder("photos")[0][0].equal(v1.functional.to_tensor(image))


# Generators that a dataset holds


class Jittered:
    def __init__(self):
        self.numpy, self.old = np.random.default_rng(), np.random.RandomState()
        self.nested = {"more": [random.Random(), torch.Generator(), np.random.default_rng()]}

    def __len__(self):
        return 4

    def __getitem__(self, record):
        python, own, other = self.nested["more"]
        from_torch = torch.rand((), generator=own).item()
        return torch.tensor(
            [self.numpy.random(), self.old.rand(), python.random(), from_torch, other.random()]
        )


class Albumented(Jittered):
    def __init__(self):
        albumentations = pytest.importorskip("albumentations")
        self.change = albumentations.Compose([albumentations.RandomBrightnessContrast(p=1)])

    def __getitem__(self, record):
        return self.change(image=np.full((2, 2, 3), 0.5, np.float32))["image"].mean()


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("kind", [Jittered, Albumented])
def test_a_generator_that_the_dataset_holds_gives_the_same_draws_on_0_and_2_workers(kind):
    alone, shared = (torch.cat(list(Steps(kind(), 2, "3epochs", workers=n))) for n in (0, 2))
    assert alone.equal(shared) and len(alone.unique()) == alone.numel()


class Clocked(Blobs):
    def __getitem__(self, record):
        return self.x[record] + time.monotonic() % 1, self.targets[record]


class Counted(Blobs):
    reads = 0

    def __getitem__(self, record):
        self.reads += 1
        return self.x[record] + self.reads, self.targets[record]


class Unseeded(torch.utils.data.IterableDataset):
    def __init__(self, size):
        self.blobs = Blobs(size)

    def __iter__(self):
        return map(self.blobs.__getitem__, np.random.default_rng().permutation(len(self.blobs)))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("data", [Blobs, Clocked, Counted, Unseeded])
def test_what_cannot_be_repeated_is_refused_before_training(cli, data, workers):
    by_batches = ("schedule=by_batches", "schedule.length=2batches", f"loader.workers={workers}")
    said = cli("plan", *own(data=data), *by_batches, status=int(data is not Blobs)).err
    assert ("could not be repeated" in said) == (data is not Blobs)


# Batches and files

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Late:
    pair: Pair
    scale: torch.Tensor = dataclasses.field(init=False, default=None)


class Tagged(list):
    def __init__(self, items, tag):
        super().__init__(items)
        self.tag = tag


def collate_late(items):
    batch = Late(Pair(*default_collate(items)))
    object.__setattr__(batch, "scale", torch.tensor(0.25))
    return collections.defaultdict(list, batch=batch, tagged=Tagged([torch.ones(1)], "mine"))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_reaches_the_task_as_it_was_collated(workers):
    batch = first_batch(Blobs(), collate=collate_late, workers=workers)
    assert batch["batch"].scale == 0.25 and batch["batch"].pair.x.equal(Blobs().x[:8])
    moved = to_device(batch, torch.device("meta"))
    assert (
        moved["batch"].scale.is_meta
        and moved["batch"].pair.y.is_meta
        and moved["tagged"][0].is_meta
    )
    assert (
        moved["tagged"].tag == "mine" and moved["absent"] == [] and not batch["tagged"][0].is_meta
    )


class OpensOnFirstUse(Blobs):
    opened_by = None

    def __getitem__(self, record):
        self.opened_by = self.opened_by or torch.multiprocessing.current_process().pid
        assert self.opened_by == torch.multiprocessing.current_process().pid
        return super().__getitem__(record)


def test_the_checks_before_training_open_no_file_that_workers_would_share(cli):
    cli("train", *own(data=OpensOnFirstUse), "loader.workers=1", "hydra.run.dir=run")
    assert summary("run")["status"] == "finished"


# Hugging Face streams


@pytest.fixture
def stream():
    datasets = pytest.importorskip("datasets")
    return lambda shards=4: datasets.Dataset.from_dict({"n": range(400)}).to_iterable_dataset(
        shards
    )


def steps_over(dataset, records):
    return Steps(dataset, 10, f"{records}records", sampler=Shuffle(1, 0, buffer=20), workers=0)


def numbers(batches):
    return [n for batch in batches for n in batch["n"].tolist()]


@pytest.mark.parametrize("shards", [1, 4])
@pytest.mark.parametrize("from_format_1", [False, True])
def test_a_resume_after_a_shuffle_buffer_loses_no_record(stream, shards, from_format_1):
    def steps():
        return steps_over(stream(shards).shuffle(seed=0, buffer_size=30), 400)

    stopped, resumed = steps(), steps()
    if from_format_1:  # which trusted the stream's state
        stopped._loader.bookmark["trial"] = [True, True]
    before = numbers(batch for _, batch in zip(range(13), stopped, strict=False))
    state = stopped.state_dict()
    if from_format_1:
        assert state["bookmark"].pop("trial") and state["bookmark"]["block"] > 0
    resumed.load_state_dict(state)
    assert before + numbers(resumed) == numbers(steps())
    assert sorted(numbers(steps())) == list(range(400))


@pytest.mark.parametrize("shards", [1, 4])
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("cut", ["take", "skip"])
def test_take_and_skip_give_the_same_records_in_every_pass(stream, shards, shuffled, cut):
    def dataset():
        whole = stream(shards).shuffle(seed=0, buffer_size=30) if shuffled else stream(shards)
        return getattr(whole, cut)(200).map(lambda row: row)

    found, expected = numbers(steps_over(dataset(), 600)), sorted(row["n"] for row in dataset())
    assert [sorted(found[start : start + 200]) for start in (0, 200, 400)] == [expected] * 3


# Data that changes under a run

PHOTOS = ("dataset=image_folder", "dataset.root=data", "augment.size=8", "model.width=2")
ARRAYS = ("dataset=arrays", "dataset.root=data", "model.width=2")
LONGER = ("resume", "run", "schedule.length=5batches")


def swap(first, second):
    Path(first).rename("held"), Path(second).rename(first), Path("held").rename(second)


def save_arrays(name, seed):
    x = np.random.default_rng(seed).integers(0, 255, (12, 8, 8), dtype=np.uint8)
    np.savez(put(f"data/{name}.npz", b""), x=x, y=np.arange(12) % 2)


def flip_a_byte(path):
    content = bytearray(Path(path).read_bytes())
    content[-10] ^= 1
    put(path, bytes(content))


@pytest.mark.parametrize(
    ("overrides", "change", "said"),
    [
        (PHOTOS, lambda: swap("data/train/cat", "data/train/dog"), "training file sizes"),
        (PHOTOS, lambda: flip_a_byte("data/train/cat/0.jpg"), "training file contents"),
        (
            PHOTOS,
            lambda: Path("data/train/cat/3.jpg").rename("data/train/cat/9.jpg"),
            "training file names",
        ),
        (PHOTOS, lambda: Path("data/val/cat/0.jpg").unlink(), "validation size: 6 there, 5 now"),
        (ARRAYS, lambda: save_arrays("train", 2), "training x"),
        (ARRAYS, lambda: save_arrays("val", 2), "validation x"),
    ],
)
def test_a_resume_refuses_data_that_has_changed_but_not_a_copy(
    cli, refused, overrides, change, said
):
    if overrides is PHOTOS:
        class_folders("data/train", 4), class_folders("data/val", 2, seed=1)
    else:
        save_arrays("train", 0), save_arrays("val", 1)
    cli("train", *overrides, "batch_size=4", "debug=smoke", "hydra.run.dir=run")
    shutil.copytree("data", "copy", copy_function=shutil.copyfile)
    change()
    assert said in refused(*LONGER)
    assert "at step 4" in cli(*LONGER, "dataset.root=copy").out


# Steps


def test_a_second_loop_over_finished_steps_warns():
    steps = Steps(range(8), 4, "1epoch", workers=0)
    assert len(list(steps)) == 2
    with pytest.warns(UserWarning, match="One loop over Steps is the whole run"):
        assert list(steps) == []


def test_steps_take_a_torch_sampler_and_leave_the_users_seed_alone():
    dataset = TensorDataset(torch.arange(12))

    def sampler():
        return RandomSampler(dataset, generator=torch.Generator().manual_seed(3))

    before = torch.get_rng_state()
    steps, reference = Steps(dataset, 4, "2epochs", sampler=sampler()), sampler()
    assert torch.get_rng_state().equal(before)
    assert [n for (batch,) in steps for n in batch.tolist()] == [*reference, *reference]
    with pytest.raises(UserError, match="Leave DistributedSampler out"):
        Steps(dataset, 4, "1epoch", sampler=DistributedSampler(dataset, 2, 0))


def test_steps_share_the_cores_among_the_ranks_on_the_node(monkeypatch):
    monkeypatch.setenv("EVENSTEP_CORES", "16")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert Steps(range(8), 4, "1epoch")._loader.workers == 16 // 4 - 1
