"""One class is all that a new kind of target needs."""

from pathlib import Path

import pytest
import torch
import yaml
from sklearn.metrics import mean_absolute_error, mean_poisson_deviance
from torch import nn
from torch.nn import functional as F

import lightning_extend as lx
from lightning_extend.cli import main
from lightning_extend.solvers.ridge import fit_ridge
from lightning_extend.tasks import TASKS, Task
from lightning_extend.tasks.task import mean_of_present
from tests import files, tiny


@pytest.fixture(autouse=True)
def _poisson():
    class Poisson(Task):
        """A count of events. The score is the logarithm of their rate."""

        name = "poisson"
        outputs_are = "1"

        def takes(self, outputs):
            return outputs == 1

        def out_of_range(self, target, outputs):
            return (target < 0) | target.isinf(), "a count is finite and at least 0"

        def predict(self, scores):
            return scores.exp()

        def loss(self, scores, target, class_weight=None):
            losses = F.poisson_nll_loss(scores, target.nan_to_num(), reduction="none")
            return mean_of_present(losses, self.present(target))

        def solve(self, features, targets, outputs, weight=None, **options):
            """By iteratively reweighted least squares."""
            scores = (targets + 0.5).log()
            for _ in range(5):
                rate = scores.exp()
                shares = rate[:, 0] if weight is None else rate[:, 0] * weight
                layer = fit_ridge(features, scores + targets / rate - 1, weight=shares, **options)
                scores = layer(features).detach()
            return layer

    yield
    del TASKS["poisson"]


def base():
    """Its last features hold every input."""
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3)).eval()
    model[0].weight.data = torch.eye(8)
    return model


def events(rows):
    """Inputs, counts of which a tenth are missing, and the true rates."""
    x = torch.randn(rows, 8)
    rate = (2 + 0.6 * x[:, 0] - 0.4 * x[:, 1]).exp()
    return x, torch.poisson(rate).masked_fill(torch.arange(rows) % 10 == 0, torch.nan), rate


@pytest.mark.parametrize("solver", ["auto", "gradient"])
def test_it_fits_probes_validates_saves_and_loads(solver):
    model, (x, counts, _), (new_x, new_counts, new_rate) = base(), events(600), events(200)
    val = tiny.loader(new_x, new_counts)
    options = {}
    if solver == "gradient":
        options["optimizer"] = lambda parameters: torch.optim.Adam(parameters, 0.05)
    module = lx.AddOutput(model, 1, "poisson", solver=solver, **options)
    tiny.trainer(max_epochs=12).fit(module, tiny.loader(x, counts, 100), val)
    assert module.solved == (solver == "auto")
    assert module.probe.task == "poisson" and module.probe.head_suffices

    out = tiny.run(module, new_x)
    rate, known = out.new[:, 0].exp(), ~new_counts.isnan()
    assert torch.equal(out.old, tiny.run(model, new_x))
    deviance, best = (mean_poisson_deviance(new_counts[known], guess[known]) for guess in (rate, new_rate))
    assert deviance < 1.15 * best

    (figures,) = tiny.trainer().validate(module, val, verbose=False)
    assert figures["val/mae"] == pytest.approx(mean_absolute_error(new_counts[known], rate[known]), rel=1e-4)
    assert figures["val/loss"] == pytest.approx((rate - new_counts * rate.log())[known].mean().item(), rel=1e-4)

    module.save("counts")
    loaded = lx.load("counts", model)
    assert loaded.task == "poisson" and torch.equal(tiny.run(loaded, new_x).new, out.new)


def test_its_own_checks_apply():
    x, counts, _ = events(64)
    with pytest.raises(lx.ExtendError, match="does not fit task='poisson'. Give 1"):
        lx.AddOutput(base(), 2, "poisson")
    with pytest.raises(lx.ExtendError, match="a count is finite and at least 0"):
        tiny.trainer().fit(lx.AddOutput(base(), 1, "poisson"), tiny.loader(x, -counts))


def test_it_can_judge_a_new_layer():
    x, counts, _ = events(200)
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1)).eval()
    module = lx.AddLayer(model, "1", task="poisson")
    tiny.trainer(max_epochs=3).fit(module, tiny.loader(x, counts), tiny.loader(x, counts))
    (row,) = module.results[0].to_dict()["table"]
    scores, known = tiny.run(model, x)[:, 0], ~counts.isnan()
    assert row["previous loss"] == pytest.approx((scores.exp() - counts * scores)[known].mean().item(), rel=1e-4)
    assert row["grown loss"] < row["previous loss"] and "grown error" not in row


@pytest.mark.slow
def test_the_command_reads_its_labels_and_writes_its_predictions():
    bert = files.save_text_model(Path("bert"), ["NEGATIVE", "POSITIVE"])
    table = files.write_table("counts.csv", files.text_rows([2, 30], 30))
    factory = {"class_path": "lightning_extend.data.transformers_model", "init_args": {"name": bert}}
    arguments = {"base": factory, "task": "poisson", "extension": "lightning_extend.Head"}
    config = {
        "model": {"class_path": "lightning_extend.AddOutput", "init_args": arguments},
        "data": {"class_path": "lightning_extend.data.TextTable", "init_args": {"train": table, "predict": table}},
        "trainer": {"max_epochs": 1, "accelerator": "cpu", "enable_progress_bar": False},
    }
    Path("job.yaml").write_text(yaml.safe_dump(config))
    assert main(["fit", "--config", "job.yaml"]) == main(["predict", "--config", "job.yaml"]) == 0
    rates = torch.tensor([float(row["output"]) for row in files.read_table("runs/job/predictions.csv")])
    assert rates.view(2, 30).median(1).values.tolist() == pytest.approx([2, 30], rel=0.2)
