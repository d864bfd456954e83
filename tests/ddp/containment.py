import torch

import lightning_extend as lx
from tests import digits, tiny
from tests.ddp import gather
from tests.digits import TEST, TRAIN, only, recall, strangers, taken


def fitted(solver, **options):
    module = lx.AddClasses(digits.base(8), ["8", "9"], may_take=range(8), solver=solver, **options)
    tiny.trainer(strategy="ddp", devices=2, max_epochs=8).fit(module, tiny.loader(*only(TRAIN, [8, 9]), 16))
    assert module.containment.regions
    for model in (module, module.export(native=True)):
        assert torch.equal(*gather(tiny.run(model, TEST[0])))
    return module


def case_no_old_data(folder):
    for solver in ("auto", "gradient"):
        module = fitted(solver)
        assert [new.examples for new in module.containment.classes] == TRAIN[1].bincount()[8:].tolist()
        assert recall(module, [8, 9]) > 0.5
        assert taken(module, only(TEST, range(8))[0], 8) < 0.07 and taken(module, strangers(), 8) < 0.05


def case_traffic_and_a_budget(folder):
    def near(seed):
        """Noisy copies of the new classes, of which a fit with no budget takes many."""
        x = only(TRAIN, [8, 9])[0].repeat(6, 1)
        return x + 0.15 * torch.randn(x.shape, generator=torch.Generator().manual_seed(seed))

    for solver in ("auto", "gradient"):
        module = fitted(solver, old_traffic=near(0), max_cannibalisation=0.05)
        first, second = gather((module.budget.shift, module.traffic_taken))
        assert first == second and module.budget.shift > 0
        assert 0.4 < module.traffic_taken.examples / len(near(0)) < 0.6
        assert taken(module, near(1), 8) < 0.06
