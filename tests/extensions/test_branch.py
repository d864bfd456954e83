import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lightning_extend as lx
from tests import tiny
from tests.versions import COMPILES_ONE_GRAPH, import_onnxruntime

KINDS = [lx.Branch, lx.SideNetwork]


def built(kind, shapes, patches=False):
    """An extension with no zero weights, so that every path reaches the scores."""
    extension = kind()
    extension.plan["patches"] = patches
    extension.build(shapes, 3)
    nn.init.normal_(extension.out.weight, std=0.1)
    return extension.eval()


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("kind", KINDS)
def test_it_learns_without_a_probe(kind, family):
    make, data = tiny.FAMILIES[family]
    (x, y), base = data(96, 4), make().eval()
    module = lx.AddOutput(base, 4, "multiclass", extension=kind(), example=x)
    assert len(module.addition.layout.taps) > 1
    tiny.trainer(max_epochs=8).fit(module, tiny.loader(x, y))
    out = tiny.run(module, x)
    assert (out.new.argmax(1) == y).float().mean() > 0.9
    assert torch.equal(tiny.logits(out.old), tiny.logits(tiny.run(base, x)))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", KINDS)
def test_padding_changes_no_score(kind, side):
    extension, pad = built(kind, [(7, 8), (7, 12), (5,)]), (3, 0) if side == "left" else (0, 3)
    features = [torch.randn(4, 6, 8), torch.randn(4, 6, 12), torch.randn(4, 5)]
    padded = [F.pad(x, (0, 0, *pad), value=torch.nan) for x in features[:2]] + features[2:]
    torch.testing.assert_close(extension(padded, F.pad(torch.ones(4, 6), pad)), extension(features, torch.ones(4, 6)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_score_depends_on_neither_the_batch_nor_the_mode(kind):
    extension = built(kind, [(3, 20, 9), (6, 5, 3), (5,)])
    features = extension.prepare([torch.randn(4, 3, 20, 9), torch.randn(4, 6, 5, 3), torch.randn(4, 5)], None)
    alone = extension([x[:1] for x in features], None)
    torch.testing.assert_close(extension.train()(features, None)[:1], alone)


def test_deep_context_picks_which_detail_to_read():
    places, which = torch.randint(8, (512, 2)), torch.randint(2, (512, 1))
    features = [F.one_hot(places, 8).float().mT, which.float()]  # two marked tokens, and which one is wanted
    wanted, errors = (places.gather(1, which) - 3.5) / 2.3, []
    for taps in (features[:1], features):
        branch = lx.Branch(width=16)
        branch.plan["patches"] = False
        branch.build([x.shape[1:] for x in taps], 1)
        branch.adapt(taps, None)
        optimizer = torch.optim.Adam(branch.parameters(), branch.lr)
        for rows in torch.randint(512, (150, 32)):
            optimizer.zero_grad()
            F.l1_loss(branch([x[rows] for x in taps], None), wanted[rows]).backward()
            optimizer.step()
        errors.append(F.l1_loss(branch(taps, None), wanted))
    assert errors[1] < errors[0] / 3


def test_autocast_leaves_the_readout_in_full_precision():
    with torch.autocast("cpu", torch.bfloat16):
        assert built(lx.Branch, [(3, 8, 8)])([torch.randn(2, 3, 8, 8)], None).dtype == torch.float32


def test_a_side_network_stores_small_maps():
    (reduced,) = built(lx.SideNetwork, [(4, 56, 56)]).prepare([x := torch.randn(2, 4, 56, 56)], None)
    torch.testing.assert_close(reduced, x.reshape(2, 4, 14, 4, 14, 4).mean((3, 5)))


class Both(nn.Module):
    """Each extension on maps and patches, and on masked tokens."""

    def __init__(self):
        super().__init__()
        self.images = nn.ModuleList(built(kind, [(3, 17, 17), (10, 8), (5,)], patches=True) for kind in KINDS)
        self.texts = nn.ModuleList(built(kind, [(6, 8), (5,)]) for kind in KINDS)

    def forward(self, maps, patches, vectors, tokens, mask):
        scores = [e(e.prepare([maps, patches, vectors], None), None) for e in self.images]
        return torch.cat(scores + [e([tokens, vectors], mask) for e in self.texts], 1)


@pytest.mark.slow
def test_it_exports_and_compiles_with_any_batch_and_length():
    def inputs(n, length):
        shapes = [(3, 17, 17), (10, 8), (5,), (length, 8)]
        return *(torch.randn(n, *shape) for shape in shapes), (
            torch.arange(length) < 3 + torch.arange(n)[:, None]
        ).long()

    model, other, free = Both().eval(), inputs(5, 9), torch.export.Dim.DYNAMIC
    wanted = model(*other).detach()
    program = torch.export.export(
        model, inputs(2, 6), dynamic_shapes=[{0: free}] * 3 + [{0: free, 1: free}] * 2, strict=False
    )
    torch.testing.assert_close(program.module()(*other), wanted)
    torch.testing.assert_close(torch.compile(model, fullgraph=COMPILES_ONE_GRAPH, backend="eager")(*other), wanted)
    onnxruntime = import_onnxruntime(any_extension=True)
    proto = torch.onnx.export(program, verbose=False, optimize=False).model_proto
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    (found,) = session.run(None, {i.name: x.numpy() for i, x in zip(session.get_inputs(), other, strict=True)})
    torch.testing.assert_close(torch.from_numpy(found), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("arguments", [([],), (3,), (["a", 1],), ("a", 0), ("a", 2.5)])
@pytest.mark.parametrize("kind", KINDS)
def test_bad_arguments_are_refused(kind, arguments):
    with pytest.raises(lx.ExtendError, match="must be"):
        kind(*arguments)


@pytest.mark.parametrize("kind", [*KINDS, lx.Prototypes])
def test_scores_per_token_are_refused(kind):
    with pytest.raises(lx.ExtendError, match="one score per example"):
        lx.AddClasses(tiny.bert(head="TokenClassification"), ["new"], extension=kind(), example=tiny.texts(2, 3)[0])
