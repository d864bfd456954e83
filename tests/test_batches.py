"""The default rules read a batch only where it can mean one thing."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning_extend as lx
from tests import tiny

X, Y = tiny.blobs(64, 4)
INDEX = torch.arange(64) + 1000
IO = lx.ModelIO()


class Pairs(nn.Module):
    def forward(self, left, right):
        return left + right


class Decoder(nn.Module):
    def forward(self, source, target):
        return source + target


@pytest.mark.parametrize("index", [INDEX, [f"row{i}" for i in range(64)], INDEX.where(INDEX < 1060, INDEX - 4)])
def test_a_third_item_that_names_the_rows_is_their_id(index):
    batch = [X, Y, index]
    assert IO.get_inputs(batch, tiny.mlp()).args == (X,) and IO.get_target(batch) is Y
    assert IO.get_ids(batch) == list(index)


@pytest.mark.parametrize("labels", [lambda x, y: y, lambda x, y: torch.arange(len(y)), lambda x, y: x["input_ids"] % 2])
def test_a_mask_is_not_taken_for_the_target(labels):
    x, y = tiny.texts(8, 3)
    batch = [x["input_ids"], x["attention_mask"], labels(x, y)]
    inputs = IO.get_inputs(batch, tiny.bert())
    assert inputs.args == (batch[0],) and inputs.mask is batch[1]
    assert IO.get_target(batch) is batch[2] and IO.get_ids(batch) is None
    assert lx.ModelIO(inputs=[0, 1]).get_target(batch) is batch[2]


def test_triples_that_could_mean_something_else_are_refused():
    x, y = tiny.texts(8, 3)
    cases = [
        ([X, INDEX, Y], tiny.mlp()),  # the index comes second
        ([X, INDEX % 7, Y], tiny.mlp()),  # lengths, or a domain
        ([X, X, INDEX], Pairs()),
        ([X, Y, torch.rand(64)], tiny.mlp()),  # weights
        ([x["input_ids"], x["attention_mask"], y], nn.Embedding(64, 3)),  # it takes no mask
        ([x["input_ids"], x["input_ids"] % 3, torch.arange(8)], tiny.bert()),  # token types, or token labels
        ([X, Y, INDEX, INDEX], tiny.mlp()),
    ]
    for batch, model in cases:
        with pytest.raises(lx.ExtendError, match=r"ModelIO\(inputs=..., target=...\)"):
            IO.get_inputs(batch, model)


def test_other_names_for_the_target():
    assert IO.get_inputs({"image": X, "target": Y}, tiny.mlp()).args == (X,)
    assert IO.get_target({"image": X, "target": Y}) is Y
    assert IO.get_target({"x": X, "y": X, "label": Y}) is Y
    assert not IO.has_target({"x": X, "y": X, "target": Y})
    assert set(IO.get_inputs({"source": X, "target": X}, Decoder()).kwargs) == {"source", "target"}


@pytest.mark.parametrize("row", [lambda i: (X[i], Y[i], i), lambda i: {"image": X[i], "target": Y[i]}])
def test_a_module_learns_the_same_from_them(row):
    base = tiny.trained(tiny.mlp(), *tiny.blobs(90, 3), steps=20)
    scores = []
    for loader in (tiny.loader(X, Y), DataLoader([row(i) for i in range(64)], 32)):
        module = lx.AddClasses(base, ["d"])
        tiny.trainer(limit_val_batches=0).fit(module, loader)
        scores.append(tiny.run(module, X))
    assert torch.equal(*scores)
