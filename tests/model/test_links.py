import pytest
import torch
from torch.nn import functional as F

import lightning_extend as lx
from tests import tiny


@pytest.mark.parametrize(("relation", "expected"), [("equal", 4 + 9), ("at_least", 9), ("at_most", 4)])
def test_relations_pull_one_way(relation, expected):
    own, other = torch.tensor([[3.0, 1.0]], requires_grad=True), torch.tensor([[1.0, 4.0]], requires_grad=True)
    penalty = lx.Link("a", relation=relation, strength=0.5).penalty(own, other)
    penalty.backward()
    assert penalty == 0.5 * expected / 2
    assert other.grad is None


def test_chosen_channels_of_maps_of_two_sizes():
    own, other = torch.randn(3, 4, 2, 2), torch.randn(3, 6, 5, 5)
    expected = F.mse_loss(own[:, [0, 3]].mean((2, 3)), other[:, [5, 1]].mean((2, 3)))
    torch.testing.assert_close(lx.Link("a", "b", nodes=[0, 3], to_nodes=[5, 1]).penalty(own, other), expected)


def test_padding_does_not_count():
    own, other = torch.randn(2, 1, 5, 4)
    found = lx.Link("a").penalty(own, other, mask=torch.tensor([[1, 1, 1, 0, 0]]))
    torch.testing.assert_close(found, F.mse_loss(own[:, :3], other[:, :3]))


def test_training_loss_is_the_sum_of_its_parts():
    x, y = tiny.blobs(60, 3)
    base = torch.nn.Sequential(
        *(part for a, b in [(8, 6), (6, 6)] for part in (torch.nn.Linear(a, b), torch.nn.Tanh()))
    )
    base.append(torch.nn.Linear(6, 3))
    links = [
        lx.Link("3", where="previous_right", strength=2),
        lx.Link("3", to="3", nodes=[0], to_nodes=[4], relation="at_least"),
        lx.Link("3", to="0:input", nodes=[1, 2], where=lambda batch: batch[1] == 0),
    ]
    module = lx.AddLayer(base, "1", x, links=links, distill=0.3, force=True, optimizer=lambda p: torch.optim.SGD(p, 0))
    layer = module.network.get_submodule(module.names[0])
    torch.nn.init.normal_(layer.branch[2].weight)
    trainer = tiny.trainer()
    trainer.fit(module, tiny.loader(x, y, 60))

    old, new = base[:4](x), base[2:4](layer(base[:2](x)))
    right = base(x).argmax(1) == y
    assert 0 < right.sum() < 60
    tied = 2 * (new - old)[right].square().mean(1).sum() / 60 + (new[:, 4] - new[:, 0]).relu().square().mean()
    tied += (new - x[:, :6])[y == 0, 1:3].square().mean(1).sum() / 60
    teacher, student = (base(x) / 2).softmax(1), (base[4](new) / 2).softmax(1)
    imitation = 0.3 * 4 * (teacher * (teacher / student).log()).sum(1).mean()
    torch.testing.assert_close(trainer.callback_metrics["train/links"], tied)
    torch.testing.assert_close(
        trainer.callback_metrics["train/loss"], F.cross_entropy(base[4](new), y) + tied + imitation
    )


def test_a_link_holds_nodes_and_leaves_no_trace():
    x, y = tiny.images(48, 3)
    base, exports = tiny.cnn().eval(), []
    for links in ([], [lx.Link("layer3", strength=100)]):
        torch.manual_seed(0)
        module = lx.AddLayer(base, "layer1", links=links, force=True)
        tiny.trainer(max_epochs=4).fit(module, tiny.loader(x, y, 16))
        exports.append(module.export())
    free, tied = exports
    third = lambda model: model.forward_intermediates(x, [3], intermediates_only=True)[0]  # noqa: E731
    assert F.mse_loss(third(tied), third(base)) < F.mse_loss(third(free), third(base)) / 2
    assert list(free.state_dict()) == list(tied.state_dict())
    assert [name for name, layer in tied.named_modules() if "forward" in vars(layer) or layer._forward_hooks] == [
        "layer1"
    ]


@pytest.mark.parametrize(
    ("link", "cause"),
    [
        (lambda: lx.Link("5", relation="above"), "'at_least'"),
        (lambda: lx.Link("5", strength=-1), "zero or more"),
        (lambda: lx.Link("5", where="right"), "'previous_right'"),
        (lambda: lx.Link("5", to="5"), "themselves"),
        (lambda: lx.Link("five"), "no layer 'five'"),
        (lambda: lx.Link("5", to="2"), "16 nodes of '5' to 32"),
        (lambda: lx.Link("5", nodes=[16]), "has 16 nodes"),
        (lambda: lx.Link("5", where=lambda batch: batch[0]), "one value for each"),
        (lambda: lx.Link("0"), "nothing before that layer trains"),
    ],
)
def test_bad_links(link, cause):
    with pytest.raises(lx.ExtendError, match=cause):
        tiny.trainer().fit(lx.AddLayer(tiny.mlp(), "2", links=[link()], force=True), tiny.loader(*tiny.blobs(8, 3)))
