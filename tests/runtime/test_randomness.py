"""A run resumed at an epoch's end gets the batches of the unbroken one."""

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, WeightedRandomSampler

from lightning_extend.runtime.randomness import RANDOM_STATES
from tests.runtime.resuming import Resumable, unbroken_and_resumed
from tests.runtime.rows import Noisy, Rows

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")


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
