"""Each rank adds noise of its own to the inputs, so each would probe differently."""

import torch

import lightning_extend as lx
from tests import tiny
from tests.analysis.probed import Bottleneck, Own


def _noisy(x, y):
    def collate(rows):
        inputs, targets = torch.utils.data.default_collate(rows)
        return inputs + 0.1 * torch.randn_like(inputs), targets

    return tiny.loader(x, y, collate_fn=collate)


def _agreed(trainer, value):
    return trainer.strategy.broadcast(value) == value


def case_ranks_report_one_probe(folder):
    callback, data = lx.DepthProbe(), _noisy(*tiny.blobs(99, 4))
    module, trainer = Own(), tiny.trainer(callbacks=[callback], strategy="ddp", devices=2)
    torch.manual_seed(trainer.global_rank)
    trainer.fit(module, data)
    assert callback.result.rows == 99 and _agreed(trainer, callback.result.scores)


def case_ranks_train_one_branch(folder):
    x, callback = torch.randn(128, 8), lx.DepthProbe()
    module = lx.AddOutput(Bottleneck())
    trainer = tiny.trainer(callbacks=[callback], strategy="ddp", devices=2, max_epochs=2)
    torch.manual_seed(trainer.global_rank)
    trainer.fit(module, _noisy(x, x[:, 5]))
    assert isinstance(module.extension, lx.Branch) and _agreed(trainer, callback.result.scores)
    assert _agreed(trainer, tiny.run(module, x).new.tolist())


def case_prototypes_equal_one_devices(folder):
    (x, y), scores = tiny.blobs(99, 4), []
    for options in ({"strategy": "ddp", "devices": 2}, {}):
        module = lx.AddClasses(torch.nn.Identity(), list("abcd"), extension=lx.Prototypes())
        tiny.trainer(**options).fit(module, tiny.loader(x, y))
        scores.append(tiny.run(module, x))
    torch.testing.assert_close(*scores, rtol=1e-4, atol=1e-4)
