"""A run that is resumed from its first checkpoint, beside the unbroken one."""

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_extend.runtime.randomness import reseed, restore_random_state, save_random_state
from tests import tiny
from tests.runtime.rows import Noisy, Recorder, numbers


class Resumable(Recorder):
    def on_save_checkpoint(self, checkpoint):
        save_random_state(self.trainer, checkpoint)

    def on_load_checkpoint(self, checkpoint):
        restore_random_state(self.trainer, checkpoint)


class Made(L.LightningDataModule):
    """Each request makes a new loader, with a new generator."""

    def __init__(self, make):
        super().__init__()
        self.make = make

    def train_dataloader(self):
        return self.make()

    def val_dataloader(self):
        return DataLoader(Noisy(4), 4)


def unbroken_and_resumed(make, seed=0, kind=Resumable, **options):
    """The rows of the second and third epoch."""

    def run(seed, path):
        reseed(seed)
        module, saver = kind(), ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
        trainer = tiny.trainer(max_epochs=3, enable_checkpointing=True, callbacks=[saver], **options)
        trainer.fit(module, Made(make), ckpt_path=path, weights_only=True)
        return module.seen["train"]

    unbroken = run(seed, None)
    return numbers(unbroken[len(unbroken) // 3 :]), numbers(run(seed + 100, "saved/epoch=0.ckpt"))
