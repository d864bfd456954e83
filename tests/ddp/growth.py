from functools import partial

import pytest
import torch

import lightning_extend as lx
from lightning_extend.model.identity import fingerprint
from tests import tiny
from tests.ddp import gather
from tests.modules.growing import ADAM, TRAIN, error, quadrants, shallow

trainer = partial(tiny.trainer, strategy="ddp", devices=2, max_epochs=3)


def case_ranks_agree_and_count_each_row_once(folder):
    base, (x, y) = shallow(), quadrants(51, 1)
    base[0].unused = torch.nn.Linear(1, 1)
    module = lx.AddLayer(base, "0", trainable="all", links=[lx.Link("0", strength=0.01)], optimizer=ADAM)
    fitter = trainer()
    torch.manual_seed(fitter.global_rank)
    fitter.fit(module, TRAIN, tiny.loader(x, y, 8))
    (step,) = module.results[0].steps
    assert step.kept and step.contest.labels == 51
    assert step.contest.grown.error == pytest.approx(error(module, x, y))
    assert len(set(gather(fingerprint(module.export())))) == 1


def case_grow(folder):
    base, (x, y) = shallow(), quadrants(102, 2)
    recipe = lx.AddLayer(base, "0", optimizer=ADAM, force=True)
    module = lx.grow(recipe, TRAIN, tiny.loader(*quadrants(51, 1)), tiny.loader(x, y), steps=2, trainer=trainer)
    assert [step.contest.labels for step in module.results[0].steps] == [51, 51]
    assert error(module, x, y) < error(base, x, y)
    assert len(set(gather(fingerprint(module.export())))) == 1


def case_sync_batchnorm_cannot_drop_the_layer(folder):
    module = lx.AddLayer(tiny.mlp(width=2), "1", trainable="all", force=True)
    with pytest.raises(lx.ExtendError, match="replaces '1'"):
        trainer(sync_batchnorm=True).fit(module, TRAIN)
