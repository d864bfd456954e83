"""A run resumed at an epoch's end gets the batches of the unbroken one."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, WeightedRandomSampler

from lightning_extend.runtime.randomness import RANDOM_STATES, reseed, restore_random_state, save_random_state
from tests import tiny
from tests.runtime.rows import Noisy, Recorder, Rows, numbers

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")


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


def seeded():
    return torch.Generator().manual_seed(5)


LOADERS = {
    "global generators": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "generator": lambda: DataLoader(Noisy(), 4, shuffle=True, generator=seeded()),
    "workers": lambda: DataLoader(Noisy(), 4, shuffle=True, generator=seeded(), num_workers=1),
    "sampler": lambda: DataLoader(Rows(), 4, sampler=WeightedRandomSampler([1] * 23, 23, generator=seeded())),
    "batch sampler": lambda: DataLoader(
        Rows(), batch_sampler=BatchSampler(RandomSampler(Rows(), generator=seeded()), 4, False)
    ),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_resumed_run_gets_the_same_batches(kind):
    unbroken, resumed = unbroken_and_resumed(LOADERS[kind])
    assert unbroken == resumed and len(resumed) == 2 * 23


def test_a_loader_that_is_asked_for_early_resumes_too():
    class Scheduled(Resumable):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 18
            return super().configure_optimizers()

    unbroken, resumed = unbroken_and_resumed(LOADERS["generator"], kind=Scheduled)
    assert unbroken == resumed


def test_a_checkpoint_with_torchs_generator_alone_resumes():
    class Earlier(Resumable):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["rng"] = torch.get_rng_state()

    unbroken, resumed = unbroken_and_resumed(lambda: DataLoader(Rows(), 4, shuffle=True), kind=Earlier)
    assert unbroken == resumed and RANDOM_STATES not in torch.load("saved/epoch=0.ckpt", weights_only=True)
