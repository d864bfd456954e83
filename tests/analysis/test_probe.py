import json
from itertools import count
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import balanced_accuracy_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset

import lightning_extend as lx
from lightning_extend.analysis import holdout
from lightning_extend.analysis.summaries import summarise
from lightning_extend.cli import main
from lightning_extend.tasks import task_named
from tests import files, offline_wandb, tiny
from tests.analysis.probed import Bottleneck, Own


def lines(n, seed=0, size=12):
    """Noise with one bright column, and that column."""
    generator = torch.Generator().manual_seed(seed)
    column = torch.randint(1, size - 1, (n,), generator=generator)
    noise = 0.2 * torch.randn(n, 1, size, size, generator=generator)
    return noise + F.one_hot(column, size)[:, None, None], column.float()


def pooling_cnn():
    """Without padding effects, so that its mean cannot tell where anything is."""
    convs = [nn.Conv2d(a, 6, 3, padding=1, padding_mode="circular") for a in (1, 6)]
    return nn.Sequential(convs[0], nn.ReLU(), convs[1], nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3)).eval()


TARGETS = {
    "regression": lambda x: 100 + 7 * x[:, :2],
    "binary": lambda x: (x[:, 0] > 0).float(),
    "multiclass": lambda x: x[:, :2].argmax(1),
    "multilabel": lambda x: (x[:, :2] > 0).float(),
}


@pytest.mark.parametrize("rows", [6, 30], ids=["wide", "tall"])
def test_left_out_equals_refitting_without_each_row(rows, monkeypatch):
    monkeypatch.setattr(holdout, "PENALTIES", [0.1])
    x, y = torch.randn(rows, 10).double(), torch.randn(rows, 2).double()
    z, t = ((x - x.mean(0)) / x.std(0, correction=0)).numpy(), ((y - y.mean(0)) / y.std(0)).numpy()
    others = [np.arange(rows) != i for i in range(rows)]
    wanted = [Ridge(0.1 * rows).fit(z[o], t[o]).predict(z[~o])[0] - t[o].mean(0) for o in others]
    np.testing.assert_allclose(holdout.left_out(x, y), wanted, atol=1e-9)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_the_score_is_the_balanced_error_against_guessing(task):
    x = torch.randn(300, 4)
    y = (x[:, :1] + torch.randn(300, 1) > 1).double()
    shift = holdout.left_out(x, y)[:, 0]
    scorer = holdout.Holdout(y, task_named(task))
    assert scorer.guess.mean() == pytest.approx(1)
    assert 1 - scorer.losses(x).mean() == pytest.approx(balanced_accuracy_score(y[:, 0], shift > 0, adjusted=True))


@pytest.mark.parametrize("missing", [False, True])
@pytest.mark.parametrize("task", TARGETS)
def test_it_finds_the_depth_that_holds_the_target(task, missing):
    x = torch.randn(400, 8)
    for start, best in {0: "head:input", 4: "wide"}.items():
        y = TARGETS[task](x[:, start:])
        if missing:
            y = y.masked_fill(torch.rand(y.shape) < 0.4, -100 if task == "multiclass" else torch.nan)
        result = lx.probe_depths(Bottleneck(), tiny.loader(x, y), task)
        assert list(result.scores) == ["wide", "narrow", "head:input"]
        assert (result.best, result.head_suffices) == (best, start == 0)
        assert result.scores["wide"] > 0.8
        assert result.scores["narrow"] > 0.8 if start == 0 else result.scores["narrow"] < 0.15


@pytest.mark.parametrize("task", ["regression", "multiclass", "multilabel"])
def test_the_task_is_read_from_the_targets(task):
    x = torch.randn(40, 8)
    assert lx.probe_depths(Bottleneck(), tiny.loader(x, TARGETS[task](x))).task == task


def test_it_sees_position_that_pooling_loses():
    result = lx.probe_depths(pooling_cnn(), tiny.loader(*lines(400)), "regression")
    assert result.depths["0"].pooled < 0.1 < 0.95 < result.scores["0"]
    assert result.scores[result.features] < 0.1
    assert result.best in ("0", "1", "2") and result.located
    assert "use a Branch" in str(result) and result.plot().axes and json.dumps(result.to_dict())


def test_it_sees_a_column_in_a_vit():
    x, y = lines(300, size=16)
    assert lx.probe_depths(tiny.vit(), tiny.loader(x.expand(-1, 3, -1, -1), y)).scores["blocks.0"] > 0.6


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_no_summary(side):
    x, pad = torch.randn(3, 5, 200), (4, 0) if side == "left" else (0, 4)
    padded = summarise(F.pad(x, (0, 0, *pad), value=99.0), F.pad(torch.ones(3, 5), pad))
    torch.testing.assert_close(padded, summarise(x, None))


def test_it_reads_text_batches_of_any_length():
    x, y = tiny.texts(96, 3)
    batches = [{k: v[i : i + 32, : 6 + i // 16] for k, v in x.items()} | {"labels": y[i : i + 32]} for i in (0, 32, 64)]
    assert lx.probe_depths(tiny.bert(), batches, "multiclass").scores["bert.embeddings"] > 0.9


@pytest.mark.parametrize("copies", [1, 3])
@pytest.mark.parametrize("task", TARGETS)
def test_noise_beats_no_guess_even_with_copied_rows(task, copies):
    x, y = torch.randn(100, 8).repeat(copies, 1), TARGETS[task](torch.randn(100, 2).repeat(copies, 1))
    wide = nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 3))
    result = lx.probe_depths(wide, tiny.loader(x, y), task)
    assert not result.learnable and result.status() == "fail" and result.rows == 100


def test_a_rare_class_is_not_taken_for_noise():
    x = torch.randn(1000, 8)
    assert lx.probe_depths(Bottleneck(), tiny.loader(x, (x[:, 0] > 2).float()), "binary").scores["wide"] > 0.4


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_sample_is_bounded_and_fair_on_sorted_data(shuffle):
    x, y = tiny.blobs(2000, 4)
    model, seen = tiny.mlp(), []
    model.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    order = y.argsort()
    result = lx.probe_depths(model, tiny.loader(x[order], y[order], shuffle=shuffle), "multiclass", max_rows=100)
    assert result.rows == 100 and result.scores["0"] > 0.9
    assert sum(seen) < (150 if shuffle else 500)


def test_an_endless_stream_ends():
    class Stream(IterableDataset):
        def __iter__(self):
            return ((x, x[0]) for x in (torch.randn(8) for _ in count()))

    assert lx.probe_depths(Bottleneck(), DataLoader(Stream(), 32), max_rows=50).scores["wide"] > 0.9


def test_the_model_is_left_as_it_was():
    model = tiny.mlp().train()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    lx.probe_depths(model, tiny.loader(*tiny.blobs(64, 4)))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(layer.training and "forward" not in vars(layer) for layer in model.modules())


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (torch.ones(32), {"task": "regression"}, "constant"),
        (torch.full((32,), torch.nan), {"task": "regression"}, "no labelled example"),
        (torch.arange(32.0).masked_fill(torch.arange(32) > 3, torch.nan), {}, "at least 8"),
        (1 / torch.arange(32.0), {}, "label inf is out of range"),
        (torch.arange(32), {"task": "binary"}, "from 0 to 1"),
        (torch.arange(32) / 7, {"task": "multiclass"}, "class ids"),
        (torch.eye(32), {"task": "multiclass"}, "one class id"),
        (torch.arange(32), {"task": "ranking"}, "task='ranking' is unknown"),
        (torch.arange(32) - 1, {}, "label -1 is out of range"),
        (torch.arange(32), {"io": lx.ModelIO(classifier="haed")}, "haed"),
        (torch.arange(32), {"io": lx.ModelIO(classifier="wide")}, "Found no Linear"),
        (torch.arange(32), {"layers": ["wid"]}, "nearest names are 'wide'"),
        (torch.arange(32), {"layers": "wide"}, "must list"),
        (torch.arange(32), {"max_rows": 2}, "too few"),
    ],
)
def test_bad_input_is_named(target, options, message):
    with pytest.raises(lx.ExtendError, match=message):
        lx.probe_depths(Bottleneck(), tiny.loader(torch.randn(32, 8), target), **options)


def test_scores_that_are_not_in_the_output_are_named():
    class Keyed(Bottleneck):
        def forward(self, x):
            return {"main": super().forward(x)}

    data = tiny.loader(torch.randn(32, 8), torch.randn(32))
    assert lx.probe_depths(Keyed(), data, io=lx.ModelIO(scores="main")).features == "head:input"
    with pytest.raises(lx.ExtendError, match="scores='mian'"):
        lx.probe_depths(Keyed(), data, io=lx.ModelIO(scores="mian"))


@pytest.mark.parametrize(("start", "kind"), [(0, lx.Head), (4, lx.Branch)])
def test_add_output_follows_the_probe(start, kind, capsys):
    x, callback = torch.randn(200, 8), lx.DepthProbe()
    module = lx.AddOutput(Bottleneck())
    trainer = tiny.trainer(max_epochs=15, callbacks=[callback])
    trainer.fit(module, tiny.loader(x, x[:, start]))
    assert type(module.extension) is kind and callback.result is module.probe
    assert (tiny.run(module, x).new[:, 0] - x[:, start]).abs().mean() < 0.05
    assert capsys.readouterr().out.count("Depth probe") == 1


@pytest.mark.parametrize(("rows", "kind"), [(140, lx.Head), (400, lx.Branch)])
def test_few_examples_get_a_solved_head_at_the_best_depth(rows, kind):
    x, module = torch.randn(rows + 200, 8), lx.AddOutput(Bottleneck(), 3, "multiclass")
    y = x[:, 4:7].argmax(1)
    tiny.trainer(max_epochs=15).fit(module, tiny.loader(x[:rows], y[:rows]))
    assert type(module.extension) is kind
    assert (tiny.run(module, x[rows:]).new.argmax(1) == y[rows:]).float().mean() > 0.8


def test_add_output_refuses_a_target_that_no_depth_holds():
    trainer = tiny.trainer()
    with pytest.raises(lx.ExtendError, match="No depth beats guessing"):
        trainer.fit(lx.AddOutput(Bottleneck()), tiny.loader(torch.randn(200, 8), torch.randn(200)))
    assert trainer.global_step == 0


def test_the_default_places_a_line_to_a_hundredth_of_a_pixel():
    base, (x, y) = pooling_cnn(), lines(200, seed=1)
    module = lx.AddOutput(base)
    tiny.trainer(max_epochs=15).fit(module, tiny.loader(*lines(512), shuffle=True))
    out = tiny.run(module, x)
    assert (out.new[:, 0] - y).abs().mean() < 0.01
    assert torch.equal(out.old, tiny.run(base, x))


def test_the_callback_probes_for_a_module_that_did_not():
    x, callback = torch.randn(100, 8), lx.DepthProbe()
    module = lx.AddOutput(Bottleneck(), extension=lx.Head())
    tiny.trainer(callbacks=[callback]).fit(module, tiny.loader(x, x[:, 5]))
    assert callback.result.best == "wide" and type(module.extension) is lx.Head


def test_on_another_module_it_only_reports(tmp_path):
    runs = []
    for callbacks in ([], [lx.DepthProbe(max_rows=40)]):
        torch.manual_seed(0)
        module, logger = Own(), L.pytorch.loggers.CSVLogger(tmp_path)
        trainer = tiny.trainer(max_epochs=2, callbacks=callbacks, logger=logger)
        trainer.fit(module, tiny.loader(*tiny.blobs(100, 4), shuffle=True))
        runs.append((module.state_dict(), torch.get_rng_state()))
    torch.testing.assert_close(*runs, rtol=0, atol=0)
    assert "probe/0" in (tmp_path / "lightning_logs/version_1/metrics.csv").read_text()
    assert callbacks[0].result.scores["0"] > 0.9


def test_the_yaml_example():
    bert = files.save_text_model(Path("bert"), ["NEGATIVE", "POSITIVE"])
    for kind, name in enumerate(["dvd", "kitchen"]):
        files.write_table(f"{name}.csv", [(text,) for text in files.sentences(kind, 30)], ["text"])
    example = Path(__file__).parents[2] / "examples/depth.yaml"
    options = [f"--model.base.name={bert}", "--trainer.max_epochs=1", "--trainer.accelerator=cpu"]
    options.append(f"--trainer.logger.save_dir={Path.cwd()}")
    assert main(["fit", "--config", str(example), *options]) == 0
    logged = offline_wandb.read()
    table = logged.table("tables/probe")
    assert [row["choice"] for row in table].count("best") == 1
    for row in table:
        assert logged.values(f"probe/{row['layer']}") == [pytest.approx(row["score"], abs=1e-3)]


@pytest.mark.parametrize("shape", [(1, 2), (5, 7), (6, 4)])
def test_a_maps_summary_ends_in_its_adaptive_pooling(shape):
    x = torch.randn(2, 4, *shape)
    torch.testing.assert_close(summarise(x, None)[1][:, -36:], F.adaptive_avg_pool2d(x, 3).flatten(1))
