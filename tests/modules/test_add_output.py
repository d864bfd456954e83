import numpy as np
import pytest
import torch
import torchvision
from sklearn import metrics
from torch import nn
from torch.nn import functional as F

import lightning_extend as lx
from tests import tiny


def targets(task, x, y):
    return {
        "regression": (2, torch.stack([1e4 + 300 * x[:, 0], 1e-3 * x[:, 1]], 1)),
        "binary": (1, (y == 1).long()),
        "multiclass": (4, y),
        "multilabel": (4, F.one_hot(y).float()),
    }[task]


@pytest.mark.parametrize("solver", ["auto", "gradient"])
@pytest.mark.parametrize("task", ["regression", "binary", "multiclass", "multilabel"])
def test_each_task_learns_with_missing_labels_and_logs_its_metrics(base, task, solver):
    (x, y), (held, classes) = tiny.blobs(320, 4), tiny.blobs(100, 4, seed=1)
    (outputs, target), truth = targets(task, x, y), targets(task, held, classes)[1]
    target[torch.rand(target.shape) < 0.3] = torch.nan if target.is_floating_point() else -100
    module = lx.AddOutput(base, outputs, task, extension=lx.Head("0"), solver=solver)
    trainer = tiny.trainer(max_epochs=15)
    trainer.fit(module, tiny.loader(x, target), tiny.loader(held, truth))
    new, logged = tiny.run(module, held).new, trainer.callback_metrics
    assert module.solved == (solver == "auto") and new.shape == (100, outputs)
    if task == "regression":
        assert metrics.r2_score(truth, new, multioutput="raw_values").min() > 0.97
        assert logged["val/mae"] == pytest.approx(metrics.mean_absolute_error(truth, new), rel=1e-3)
    else:
        predicted = new.argmax(1) if task == "multiclass" else (new > 0).squeeze(1)
        f1 = metrics.f1_score(truth, predicted, average="binary" if task == "binary" else "macro")
        assert f1 > 0.9 and logged["val/f1"] == pytest.approx(f1)


def test_a_class_and_an_output_stack_in_either_order(base):
    x, y = tiny.blobs(160, 4)
    first = lx.AddOutput(base, name="width", extension=lx.Head("0"))
    tiny.trainer().fit(first, tiny.loader(x, x[:, 0]))
    second = lx.AddClasses(first, ["d"])
    tiny.trainer().fit(second, tiny.loader(x, y))
    third = lx.AddOutput(second.export(), name="height", extension=lx.Head("base.0"))
    tiny.trainer().fit(third, tiny.loader(x, x[:, 1]))
    out = third.export()(x)
    assert torch.equal(out.old[:, :3], tiny.run(base, x)) and (out.old.argmax(1) == y).float().mean() > 0.9
    assert torch.equal(out.width, first(x).width) and torch.allclose(out.height[:, 0], x[:, 1], atol=0.05)
    with pytest.raises(lx.ExtendError, match="other than 'old', 'width', 'height'"):
        lx.AddOutput(third, name="width")


class Odd(nn.Module):
    """Calls one layer twice and one never, overwrites a layer's output, and returns a dict with no scores."""

    def __init__(self):
        super().__init__()
        self.first, self.twice, self.unused = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.recurrent = nn.GRU(8, 4, batch_first=True)

    def forward(self, x):
        hidden = self.twice(self.twice(self.first(x).relu_()))
        return {"a": hidden, "b": self.recurrent(hidden[:, None])[0]}


@pytest.mark.parametrize("wrap", [lambda base: base, lambda base: torch.compile(base, backend="eager")])
def test_a_tap_reads_the_layers_own_output(wrap):
    base, x = Odd(), torch.randn(200, 8)
    target = tiny.run(base.first, x)[:, 0]  # its negative half is gone after the in-place ReLU
    module = lx.AddOutput(wrap(base), extension=lx.Head("first"))
    tiny.trainer().fit(module, train := tiny.loader(x, target), train)
    assert torch.allclose(module(x).new[:, 0], target, atol=0.01)
    assert torch.equal(module(x).old["b"], tiny.run(base, x)["b"])
    assert lx.AddOutput(base, extension=lx.Head("recurrent"))(x).new.shape == (200, 1)


@pytest.mark.parametrize(
    ("tap", "message"),
    [("frist", "nearest names are 'first'"), ("twice", "runs 2 times.*'first'"), ("unused", "never runs.*'first'")],
)
def test_bad_taps(tap, message):
    with pytest.raises(lx.ExtendError, match=message):
        lx.AddOutput(Odd(), extension=lx.Head(tap), example=torch.randn(2, 8))


@pytest.mark.parametrize("options", [{}, {"extension": lx.Head()}, {"extension": lx.Head(hidden=[4])}])
@pytest.mark.parametrize(
    ("outputs", "task", "target", "message"),
    [
        (1, "regression", torch.randn(64, 2), "shape"),
        (1, "regression", torch.full((64,), 3.0), "constant"),
        (3, "multiclass", torch.ones(64).long(), "constant"),
        (3, "multiclass", torch.arange(64) % 4, "out of range"),
        (3, "multiclass", torch.arange(64) % 3 / 2, "out of range"),
        (1, "binary", torch.arange(64) % 4, "out of range"),
    ],
)
def test_bad_targets(base, outputs, task, target, message, options):
    with pytest.raises(lx.ExtendError, match=message):
        tiny.trainer().fit(lx.AddOutput(base, outputs, task, **options), tiny.loader(tiny.blobs(64, 4)[0], target))


def test_io_overrides_the_rules_and_errors_name_the_field(base):
    x = tiny.blobs(64, 4)[0]
    batches = torch.utils.data.DataLoader([(row[0], "name", row) for row in x], 64)
    with pytest.raises(lx.ExtendError, match=r"ModelIO\(inputs=..., target=...\)"):
        tiny.trainer().fit(lx.AddOutput(base), batches)
    module = lx.AddOutput(base, extension=lx.Head("0"), io=lx.ModelIO(inputs=2, target=0))
    tiny.trainer().fit(module, batches)
    assert torch.allclose(module(x).new[:, 0], x[:, 0], atol=0.05)


def test_a_concatenated_map_is_not_taken_for_channels_last():
    base = torchvision.models.DenseNet(8, (2, 2), 16, num_classes=3)
    module = lx.AddOutput(
        base, np.int64(2), extension=lx.Head("features.denseblock1"), example=torch.randn(2, 3, 32, 32)
    )
    assert module.extension.out.in_features == 16 + 2 * 8
