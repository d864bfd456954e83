"""Contained classes in saves, checkpoints and exports."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

import lightning_extend as lx
from lightning_extend.model.regions import embed
from tests import digits, tiny
from tests.digits import TEST, TRAIN, add, only, recall, strangers, taken

X = torch.cat([TEST[0], strangers(200)])


def alone(old=9, each=None, **options):
    """Fitted on the new classes' examples and nothing else."""
    new = range(old, 10)
    return add(digits.base(old), map(str, new), only(TRAIN, new, each), may_take=range(old), **options)


def test_data_that_cover_the_old_classes_give_plain_rows():
    base = digits.base()
    module = add(base, "9", TRAIN)
    scores = tiny.run(module, X)
    assert torch.allclose(scores[:, 9:], F.linear(tiny.run(base[:-1], X), *module.extension.rows()), atol=1e-4)
    assert torch.allclose(tiny.run(module.export(native=True), X), scores, atol=1e-4)
    module.save("saved")
    assert torch.equal(tiny.run(lx.load("saved", base), X), scores)


@pytest.mark.parametrize("options", [{}, {"solver": "gradient", "epochs": 3}, {"extension": lx.Prototypes()}])
def test_a_contained_model_saves_and_loads_with_equal_scores(options):
    module = alone(8, **options)
    module.save("saved")
    assert torch.equal(tiny.run(lx.load("saved", digits.base(8)), X), tiny.run(module, X))


@pytest.mark.parametrize("each", [5, 40])
@pytest.mark.parametrize("replay", [0, 2])
def test_a_save_holds_no_example_unless_asked(each, replay):
    alone(each=each, replay=replay).save("saved")
    x = only(TRAIN, [9], each)[0]
    features = tiny.run(digits.base()[:-1], x)
    tensors = [tensor for file in Path("saved").glob("*.safetensors") for tensor in load_file(file).values()]
    likeness = [
        (F.normalize(tensor.float().reshape(-1, rows.shape[1])) @ F.normalize(rows).T).abs().max()
        for rows in (x, features, embed(features))
        for tensor in tensors
        if tensor.shape[-1:] == rows.shape[1:] and tensor.numel()
    ]
    assert (max(likeness) > 0.9995) == bool(replay)


@pytest.mark.parametrize("solver", ["auto", "gradient"])
def test_a_checkpoint_loads_and_resumes_as_the_unbroken_run(solver):
    def fit(ckpt_path=None, **options):
        torch.manual_seed(0)
        module = lx.AddClasses(digits.base(8), ["8", "9"], may_take=range(8), solver=solver)
        tiny.trainer(max_epochs=4, **options).fit(module, tiny.loader(*only(TRAIN, [8, 9])), ckpt_path=ckpt_path)
        return module

    whole = fit(enable_checkpointing=True, callbacks=[ModelCheckpoint("kept", "{epoch}", save_top_k=-1)])
    first, *_ = checkpoints = sorted(Path("kept").iterdir())
    assert torch.equal(tiny.run(lx.load(checkpoints[-1], digits.base(8)), X), tiny.run(whole, X))
    assert taken(lx.load(first, digits.base(8)), only(TEST, range(8))[0], 8) < 0.07
    assert torch.allclose(tiny.run(fit(first), X), tiny.run(whole, X), atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"solver": "gradient", "epochs": 5}])
def test_a_native_export_takes_little_and_says_what_recall_that_cost(options, capsys):
    module, base = alone(**options), digits.base()
    capsys.readouterr()
    native = module.export(native=True)
    assert [type(layer) for layer in native] == [nn.Linear, nn.ReLU, nn.Linear]
    assert torch.allclose(tiny.run(native, X)[:, :9], tiny.run(base, X), atol=1e-4)
    assert recall(native, [9]) > 0.35
    assert taken(native, only(TEST, range(9))[0]) < 0.08
    assert taken(native, strangers()) < 0.1
    before, after = (taken(model, only(TRAIN, [9])[0]) for model in (module, native))
    assert f"{after:.0%}, against {before:.0%} before merging" in capsys.readouterr().out


def test_a_native_export_keeps_the_budget():
    """Noisy nines stand for old traffic that the unshifted rows take."""
    nines = only(TEST, [9])[0]
    held, fresh = (nines[torch.randint(len(nines), (3000,))] + 0.25 * torch.randn(3000, 64) for _ in range(2))
    assert taken(alone().export(native=True), fresh) > 0.1
    module = alone(max_cannibalisation=0.05, val=(held, torch.full((3000,), 4)))
    assert taken(module, fresh) <= 0.06
    assert 0.01 < taken(module.export(native=True), fresh) <= 0.06


def test_a_contained_model_exports_as_a_program():
    module = alone(8)
    program = torch.export.export(
        module.export(), (X[:4],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), strict=False
    )
    torch.testing.assert_close(program.module()(X), tiny.run(module, X), atol=1e-4, rtol=1e-4)


def test_removing_a_class_keeps_the_other_scores_and_erases_its_region():
    model = alone(7).export()
    scores, smaller = tiny.run(model, X), model.remove_class("8")
    assert smaller.class_names == [*map(str, range(8)), "9"]
    assert torch.equal(tiny.run(smaller, X), scores[:, [*range(8), 9]])
    assert torch.equal(tiny.run(model, X), scores)
    before, after = (each.additions[0].containment.state_dict() for each in (model, smaller))
    for name in ("regions.centres", "regions.headings", "regions.axes", "regions.variances", "row_weight"):
        assert before[name][1].any() and not after[name][1].any()
