"""A Lightning module on evenstep's stream. To Lightning, the whole run is one epoch.

python examples/lightning_module.py [LENGTH]
"""

import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from evenstep import Steps
from evenstep.augment import CropFlip

from evenstep_lab.datasets import fashion_sample
from evenstep_lab.models import SmallCNN


class Classifier(lightning.LightningModule):
    def __init__(self, length: str) -> None:
        super().__init__()
        self.model, self.length = SmallCNN(num_classes=10, channels=1, dropout=0.1), length

    def train_dataloader(self) -> Steps:
        # Made here, since the ranks exist by now. Lightning saves and loads its state_dict.
        self.steps = Steps(fashion_sample("train"), 48, self.length, augment=CropFlip())
        return self.steps

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        loss = torch.nn.functional.cross_entropy(self.model(images), labels)
        if self.steps.every("0.5epochs"):
            self.print(f"step {self.steps.step}, epoch {self.steps.epoch:.2f}, loss {loss:.3f}")
        return loss * self.steps.loss_scale

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)


if __name__ == "__main__":
    torch.manual_seed(0)
    saved = Path("lightning_module/last.ckpt")
    trainer = lightning.Trainer(
        max_epochs=1,
        logger=False,
        enable_progress_bar=False,
        use_distributed_sampler=False,
        callbacks=ModelCheckpoint(
            saved.parent, "last", every_n_train_steps=10, enable_version_counter=False
        ),
    )
    module = Classifier(sys.argv[1] if sys.argv[1:] else "2epochs")
    trainer.fit(module, ckpt_path=saved if saved.exists() else None, weights_only=True)
