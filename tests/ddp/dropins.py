import copy
from functools import partial

import pytest
import torch

import lightning_extend as lx
from tests import tiny
from tests.ddp import gather
from tests.heads import Classifier, TwoHeads, changed, data, state


def fit(module, callback, train, val, **options):
    tiny.trainer(callbacks=[callback], strategy="ddp", devices=2, **options).fit(module, train, val)
    return callback.result


def assert_ranks_agree(module, result):
    first, second = gather([p.detach() for p in module.parameters()])
    assert all(map(torch.equal, first, second))
    first, second = gather(result.to_dict())
    assert first == second


def case_graph_freeze(folder):
    class NewLoss(TwoHeads):  # the old head is outside the loss, which DDP refuses unless it is frozen in time
        def training_step(self, batch, batch_idx):
            return torch.nn.functional.cross_entropy(self(batch[0])[1], batch[1])

    module = NewLoss()
    before = state(module)
    result = fit(module, lx.GraphFreeze("old_head"), data(), data(32), max_epochs=2)
    assert changed(before, module) == {name for name in before if name.startswith("new_head")}
    assert_ranks_agree(module, result)


def case_ick_refit_equals_one_devices(folder):
    # 95 rows would be padded by a sampler, and one held-out batch leaves a rank with none.
    train, val = data(95), data(31, 1)
    module = Classifier(tiny.mlp()[4:], lr=0.0)
    module.net[0] = torch.nn.Linear(8, 16)
    alone = copy.deepcopy(module)
    expected = lx.refit_classifier(alone, train, val)
    result = fit(module, lx.ICKRefit(), train, val)
    assert result.accepted and result.gain == pytest.approx(expected.gain)
    torch.testing.assert_close(module.net[-1].weight, alone.net[-1].weight, atol=0.02, rtol=0.02)
    assert_ranks_agree(module, result)


def case_training_goes_on_in_step_after_a_refit(folder):
    module = Classifier(schedule=partial(torch.optim.lr_scheduler.MultiStepLR, milestones=[1]))
    result = fit(module, lx.ICKRefit(), data(), data(64, 1), max_epochs=3)
    assert [refit.epoch for refit in result.history] == [0, 2] and result.history[0].accepted
    assert_ranks_agree(module, result)


def case_layer_convergence(folder):
    module = Classifier(lr=0.05)
    result = fit(module, lx.LayerConvergence(), data(), data(64, 1), max_epochs=2)
    assert result.examples == 64 and len(result.times) == 2 and min(result.scores.values()) < 0.999
    assert_ranks_agree(module, result)
