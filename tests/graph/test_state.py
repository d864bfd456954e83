import pytest
import torch
from torch import nn

from lightning_extend.graph.state import restoring
from tests import tiny


@pytest.mark.parametrize("parameters", [False, True])
def test_restoring_undoes_a_pass_that_fails(parameters):
    model = tiny.mlp()
    model.history = {"sizes": [1]}
    layers, weight = list(model), model[0].weight.clone()
    with pytest.raises(KeyboardInterrupt), restoring(model, parameters), torch.no_grad():
        model(tiny.blobs(4, 2)[0])
        model.eval()
        model[2] = nn.Tanh()
        model.history["sizes"].append(2)
        model.added = True
        model[0].weight += 1
        raise KeyboardInterrupt
    assert list(model) == layers and all(module.training for module in model.modules())
    assert model.history == {"sizes": [1]} and not hasattr(model, "added")
    assert model[1].num_batches_tracked == 0 and not model[1].running_mean.any()
    assert torch.equal(model[0].weight, weight if parameters else weight + 1)
