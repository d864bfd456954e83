"""Whether the ranks of a distributed run hold the same rows, which a pass must then deal out among them."""

from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, DistributedSampler

from .content import content_keys
from .copies import is_indexed, length_of, stream_copy
from .epochs import first_epoch_served
from .internals import adds_distributed_sampler, running_loaders
from .ranks import Unpadded, gather
from .sampling import Draws, draws_of, loader_of, shuffled
from .stages import Stage


def ranks_have_own_rows(loader: Any, trainer: Trainer, stage: Stage = "train") -> bool:
    """Whether each rank's loader is another, so that a row index means nothing on another rank.

    Call it on every rank. Where no ``DistributedSampler`` settles it, the ranks compare what their loaders give.
    """
    if trainer.world_size == 1 or has_distributed_sampler(loader, trainer):
        return False
    if is_indexed(loader):
        return data_sets_differ(loader, gather(draws_of(loader, trainer, stage), trainer), trainer, stage)
    return streams_differ(loader, None, trainer, stage)


def counting_once(trainer: Trainer) -> Unpadded:
    """For the validation or test loop that is starting. Call it on every rank.

    A loader that gives every rank the same rows counts on the first rank only.
    """
    if trainer.world_size == 1:
        return Unpadded()
    loaders, _ = running_loaders(trainer)
    copies = [loader for loader in loaders.values() if _is_read_whole_by_each_rank(loader, trainer)]
    return Unpadded(counted_elsewhere=[] if trainer.is_global_zero else copies)


def _is_read_whole_by_each_rank(loader: Any, trainer: Trainer) -> bool:
    if has_distributed_sampler(loader, trainer) or isinstance(loader, Iterator):  # A look would use an iterator up.
        return False
    stage: Stage = "test" if trainer.testing else "val"
    if is_indexed(loader):
        ranks = gather(draws_of(loader, trainer, stage), trainer)
        same_rows = all(set(draws.rows) == set(ranks[0].rows) for draws in ranks)
        return same_rows and not data_sets_differ(loader, ranks, trainer, stage)
    limit = trainer.limit_test_batches if trainer.testing else trainer.limit_val_batches
    return not streams_differ(loader, limit if isinstance(limit, int) else None, trainer, stage)


def has_distributed_sampler(loader: Any, trainer: Trainer) -> bool:
    """Whether the loader has one or gets one from Lightning. Either way the ranks share one data set."""
    if not is_indexed(loader):
        return False
    samplers = (loader.sampler, getattr(loader.batch_sampler, "sampler", None))
    return adds_distributed_sampler(trainer) or any(isinstance(sampler, DistributedSampler) for sampler in samplers)


def data_sets_differ(loader: DataLoader[Any], ranks: list[Draws], trainer: Trainer, stage: Stage) -> bool:
    """Compares the rows that every rank's sampler reaches. If there are none, no row can be read twice."""
    if len(set(gather(length_of(loader.dataset), trainer))) > 1:
        return True
    common = set.intersection(*(set(draws.rows) for draws in ranks))
    batches = [[row for row in batch if row in common] for batch in ranks[0].batches]
    batches = shuffled([batch for batch in batches if batch])
    return not batches or _differ(loader_of(loader, batches), trainer, stage, first_epoch_served(loader))


def streams_differ(loader: Any, limit: int | None, trainer: Trainer, stage: Stage) -> bool:
    """Compares the first ``limit`` batches."""

    def batches() -> Iterable[Any]:
        yield from islice(stream_copy(loader, trainer), limit)

    return _differ(batches(), trainer, stage, first_epoch_served(loader))


def _differ(batches: Iterable[Any], trainer: Trainer, stage: Stage, epoch: int | None) -> bool:
    """Ranks with rows of their own mostly differ at once, so each exchange covers twice the batches of the last."""
    keys = content_keys(batches, trainer, stage, epoch)
    for exchange in count():
        own = list(islice(keys, 2**exchange))
        if any(other != own for other in gather(own, trainer)):
            return True
        if not own:
            break
    return False
