import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
import transformers

import lightning_extend as lx
from tests import tiny
from tests.versions import COMPILES_ONE_GRAPH, import_onnxruntime


def stacked(family, extensions):
    """A base with a new class and an output for each extension, each with random weights."""
    make, data = tiny.FAMILIES[family]
    base, x = make().eval(), data(6, 3)[0]
    module = lx.AddClasses(base, ["d"], example=x)
    module.addition.calibration.reset()
    module.state.fitted = True
    for index, extension in enumerate(extensions):
        module = lx.AddOutput(module, 2, name=f"new{index}", extension=extension, example=x)
        for parameter in module.extension.learned().parameters():
            torch.nn.init.normal_(parameter, std=0.2)
        module.state.fitted = True
    return base, module.export()


@pytest.fixture(scope="module", params=["cnn", "bert"])
def served(request):
    tap = {"cnn": "layer1.0", "bert": "bert.encoder.layer.0"}[request.param]
    extensions = [lx.Branch(tap), lx.SideNetwork(), lx.LoRA(), lx.Adapter()]
    return *stacked(request.param, extensions), tiny.FAMILIES[request.param][1]


def call(x):
    return ((), x) if isinstance(x, dict) else ((x,), {})


def same(found, expected, **tolerance):
    assert list(found) == list(expected)
    for name in expected:
        torch.testing.assert_close(found[name], expected[name], **tolerance)


def test_copies_and_threads(served):
    base, model, data = served
    batches = [data(4 + i % 3, 3, seed=i)[0] for i in range(24)]
    expected = [tiny.run(model, x) for x in batches]
    assert torch.equal(expected[0].old[:, :3], tiny.logits(tiny.run(base, batches[0])))
    with ThreadPoolExecutor(4) as pool:
        for found, wanted in zip(pool.map(lambda x: tiny.run(model, x), batches), expected, strict=True):
            same(found, wanted, rtol=0, atol=0)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        same(tiny.run(other, batches[0]), expected[0], rtol=0, atol=0)


@pytest.mark.slow
def test_compile(served):
    _, model, data = served
    compiled = torch.compile(model, fullgraph=COMPILES_ONE_GRAPH, backend="eager")
    for seed in range(2):
        x = data(5, 3, seed=seed)[0]
        same(tiny.run(compiled, x), tiny.run(model, x))


ALONE = """
import sys, torch
sys.modules["lightning_extend"] = None
args, kwargs, expected = torch.load("case.pt")
torch.testing.assert_close(torch.export.load("model.pt2").module()(*args, **kwargs), expected)
"""


@pytest.mark.slow
def test_a_program_and_an_onnx_file_run_without_this_package(served):
    _, model, data = served
    (args, kwargs), x = call(data(6, 3)[0]), data(4, 3, seed=1)[0]
    auto = torch.export.Dim.AUTO
    shapes = {name: {0: auto, 1: auto} for name in kwargs} or ({0: auto},)
    program = torch.export.export(model, args, kwargs, dynamic_shapes=shapes, strict=False)
    x = {name: value[:, :9].contiguous() for name, value in x.items()} if kwargs else x
    expected = dict(tiny.run(model, x))
    torch.export.save(program, "model.pt2")
    torch.save((*call(x), expected), "case.pt")
    subprocess.run([sys.executable, "-c", ALONE], check=True)
    onnxruntime = import_onnxruntime()
    torch.onnx.export(program, f="model.onnx", verbose=False)
    feed = {name: value.numpy() for name, value in (x if kwargs else {"x": x}).items()}
    found = map(torch.from_numpy, onnxruntime.InferenceSession("model.onnx").run(None, feed))
    same(dict(zip(expected, found, strict=True)), expected, rtol=1e-3, atol=1e-4)


def test_a_native_transformers_model_reloads_with_its_labels(capsys):
    base, (x, y) = tiny.bert().eval(), tiny.texts(64, 4)
    module = lx.AddClasses(base, ["refund"], solver="gradient")
    tiny.trainer().fit(module, tiny.loader(x, y))
    native = module.export(native=True, example=x)
    assert type(native) is type(base) and b"lightning_extend" not in pickle.dumps(native)
    change = (tiny.run(native, x).logits.double() - tiny.run(module, x)).abs()
    assert native.rounding == {"old": change[:, :3].max(), "new": change[:, 3:].max()} and change.max() < 1e-4
    assert "rounding" in capsys.readouterr().out
    native.save_pretrained("native")
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained("native")
    assert loaded.config.id2label[3] == "refund" and base.config.num_labels == 3
    assert loaded(**x, labels=y).logits.allclose(module(x), atol=1e-4)


def test_a_native_timm_model_reloads_with_its_labels():
    base, (x, y) = timm.create_model("test_resnet", num_classes=3).eval(), tiny.images(64, 4, 32)
    module = lx.AddClasses(base, ["rose"], class_names=list("abc"))
    tiny.trainer().fit(module, tiny.loader(x, y))
    module.save("saved")
    timm.models._hub.save_for_hf(lx.load("saved", base).export(native=True), "native", safe_serialization=True)
    loaded = timm.create_model("local-dir:native", pretrained=True).eval()
    assert loaded.pretrained_cfg["label_names"] == [*"abc", "rose"]
    assert loaded(x).allclose(module(x), rtol=1e-3, atol=1e-2)


def test_a_half_precision_merge_shows_its_error():
    base, (x, y) = tiny.trained(tiny.mlp(), *tiny.blobs(90, 3)).bfloat16(), tiny.blobs(80, 4)
    module = lx.AddClasses(base, ["d"])
    tiny.trainer().fit(module, tiny.loader(x := x.bfloat16(), y))
    assert torch.equal(module(x)[:, :3], base(x))
    assert module.export(native=True, example=x).rounding["new"] > 1e-3


def test_what_cannot_merge_is_refused():
    adapted, output = (
        lx.AddClasses(tiny.mlp(), ["d"], extension=lx.LoRA()),
        lx.AddOutput(tiny.mlp(), extension=lx.Head()),
    )
    for module, message in ((adapted, "not a linear Head"), (output, "no place for the output")):
        tiny.trainer().fit(module, tiny.loader(*tiny.blobs(80, 4)))
        with pytest.raises(lx.ExtendError, match=message):
            module.export(native=True)
