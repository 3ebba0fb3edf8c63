"""Photos through a whole `train` run, with a model that costs nothing and nothing tuned."""

import peers
import torch
from measuring import Result, compare, pace, rate, trained
from peers import BATCH, CORES
from photos import photo_folder
from torch import nn
from torchvision import transforms

_LIST = ("RandomResizedCrop,size:224", "RandomHorizontalFlip", "TrivialAugmentWide")


class Free(nn.Linear):
    """It looks at one pixel."""

    def __init__(self, num_classes: int, **_: object) -> None:
        super().__init__(3, num_classes)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input[:, :, 0, 0])


def _ours(steps: int, *overrides: str) -> float:
    data = "dataset=image_folder", f"dataset.root={photo_folder()}", "dataset.val_fraction=0"
    schedule = (
        "schedule=by_batches",
        f"schedule.length={steps}batches",
        "schedule.log_every=2batches",
    )
    model = "model._target_=in_train.Free", f"batch_size={BATCH}", "launch=cpu"
    rows = trained(*data, *schedule, *model, *overrides)
    # The first steps start the loader, and the last ones find their batches loaded.
    return pace([row for row in rows if 2 < row["step"] <= steps - 4])


def photos(rounds: int) -> Result:
    root = photo_folder()
    listed = ",".join(f"{{_target_:torchvision.transforms.v2.{each}}}" for each in _LIST)
    own = "augment=transforms", f"augment.train=[{listed}]", f"loader.workers={CORES}"
    policy = [transforms.TrivialAugmentWide(), *peers.AS_FLOATS]
    trivial = {
        "evenstep": lambda: _ours(28, "augment=imagenet_trivial"),
        "DALI": lambda: rate(peers.dali_photos(root, trivial=True), BATCH, 3),
    }
    lists = {
        "evenstep": lambda: _ours(24, *own),
        "stock": lambda: rate(peers.stock(peers.photo_files(root, policy)), BATCH, 3),
    }
    plain = {
        "evenstep": lambda: _ours(32, "augment=imagenet"),
        "DALI": lambda: rate(peers.dali_photos(root), BATCH, 3),
    }
    compare("In train: with TrivialAugment (images a second)", trivial, "DALI", rounds)
    compare("In train: a list of transforms (images a second)", lists, "stock", rounds)
    return compare("In train: crop and flip (images a second)", plain, "DALI", rounds)
