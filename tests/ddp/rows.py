"""Every row counts once in a fit and in its figures, however the ranks come by their rows."""

import lightning as L
import torch
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

import lightning_extend as lx
from tests import tiny, users
from tests.ddp import gather

X, Y = users.overlapping(512)


def two(**options):
    return tiny.trainer(strategy="ddp", devices=2, **options)


def base():
    return tiny.trained(tiny.mlp(), X[Y < 3], Y[Y < 3])


def solved_alone(module, trainer, loader):
    """The scores that one process gives, on every rank."""
    if trainer.is_global_zero:
        tiny.trainer(devices=1).fit(module, loader)
    return gather(tiny.run(module, X) if trainer.is_global_zero else None)[0]


class OwnShard(L.LightningDataModule):
    def train_dataloader(self):
        rows = torch.arange(len(Y)).chunk(2)[self.trainer.global_rank]
        return tiny.loader(X[rows], Y[rows])


class Whole(IterableDataset):
    def __iter__(self):
        return zip(X[:100], Y[:100], strict=True)


def case_rows_that_the_user_has_sharded_are_all_solved(folder):
    model, trainer = base(), two(use_distributed_sampler=False)
    module = lx.AddClasses(model, ["d"])
    trainer.fit(module, OwnShard())
    assert module.containment.classes[0].examples == 128
    alone = solved_alone(lx.AddClasses(model, ["d"]), trainer, tiny.loader(X, Y))
    assert torch.allclose(tiny.run(module, X), alone, atol=1e-2)


def case_own_shards_keep_their_own_targets_when_the_loader_is_skipped(folder):
    model, scores = base(), []
    for cache in ("dataset", False):
        torch.manual_seed(0)
        module = lx.AddOutput(model, 4, "multiclass", extension=lx.Head(), solver="gradient", cache=cache)
        two(use_distributed_sampler=False, max_epochs=3).fit(module, OwnShard())
        scores.append(tiny.run(module, X).new)
    assert torch.allclose(*scores, atol=1e-3)


def case_a_samplers_weights_count_as_in_one_process(folder):
    def loader():
        return tiny.loader(X, (Y == 3).long(), sampler=WeightedRandomSampler(1 + 5.0 * (Y == 3), len(Y)))

    model, trainer = base(), two()
    module, other = (lx.AddOutput(model, 2, "multiclass", extension=lx.Head()) for _ in range(2))
    trainer.fit(module, loader())
    assert torch.allclose(tiny.run(module, X).new, solved_alone(other, trainer, loader())["new"], atol=1e-2)


def case_a_validation_stream_that_every_rank_reads_whole_counts_once(folder):
    lost, drift = lx.Cannibalisation(), lx.LogitDrift()
    module, trainer = lx.AddClasses(base(), ["d"]), two(callbacks=[lost, drift])
    trainer.fit(module, tiny.loader(X[100:], Y[100:]), DataLoader(Whole(), 32))
    assert sum(lost.result.per_class["support"].values()) == drift.result.count == 100
    right = tiny.run(module, X[:100]).argmax(1) == Y[:100]
    assert torch.isclose(trainer.callback_metrics["val/accuracy"], right.float().mean())
