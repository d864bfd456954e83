import os

import pytest
import torch
from torch import distributed as dist
from torch.nn import functional as F

from lightning_extend import ExtendError
from lightning_extend.solvers.ridge import fit_ridge
from lightning_extend.solvers.softmax import fit_logistic, fit_softmax
from tests import tiny


def case_shards_give_the_result_of_one_process(folder):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    rank = int(os.environ["RANK"])
    x, y = tiny.blobs(200, 4)
    x, y = (x + 2 * torch.randn_like(x))[y.argsort()], y.sort().values  # so that a rank lacks some classes
    wide, hot = torch.cat([x, torch.randn(200, 220)], 1), F.one_hot(y).float()
    hot[:30, 1] = torch.nan
    jobs = [
        (fit_softmax, x, y, {}),
        (
            fit_softmax,
            x,
            y,
            {"fixed_logits": torch.randn(200, 2), "weight": torch.rand(200), "folds": y * 0 + torch.arange(200)},
        ),
        (fit_logistic, x, hot, {}),
        (fit_softmax, x + 300, y, {"fixed_logits": torch.randn(200, 2) + 300}),
        (fit_ridge, x, hot.double() + 1.7e9, {}),
        (fit_ridge, x, hot, {}),
        (fit_ridge, wide, hot, {}),
        (fit_ridge, x, hot, {"weight": torch.rand(200) * (1 + y)}),
        (fit_ridge, wide, hot, {"weight": torch.rand(200) * (1 + y)}),
    ]
    for cut in (70, 0):
        mine = slice(cut, None) if rank else slice(cut)
        for fit, features, targets, options in jobs:
            expected = fit(features, targets, **options)
            shard = {name: value[mine] for name, value in options.items()}
            found = fit(features[mine], targets[mine], **shard, distributed=True)
            assert found.l2 == pytest.approx(expected.l2, rel=1e-4)
            torch.testing.assert_close(found(features), expected(features), atol=5e-3, rtol=0)
            other = found.weight.detach().clone()
            dist.broadcast(other, 0)
            assert torch.equal(other, found.weight)

    x[0, 0] = torch.nan if rank else 0
    with pytest.raises(ExtendError, match="NaN"):
        fit_softmax(x, y, distributed=True)
