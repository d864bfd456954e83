import copy

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from scipy.linalg import subspace_angles
from sklearn.decomposition import PCA
from torch import nn

import lightning_extend as lx
from tests import tiny
from tests.heads import Classifier, data

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")


def noise(n, *shape):
    return tiny.loader(torch.randn(n, *shape), torch.zeros(n))


def reference(a, b):
    a, b = (PCA(0.99, svd_solver="full").fit_transform(x.double().numpy()) for x in (a, b))
    return np.cos(subspace_angles(a, b)).mean()


@pytest.mark.parametrize(
    ("build", "shape", "rows"),
    [
        (lambda: nn.Linear(30, 12), (30,), lambda x: x),
        (lambda: nn.Linear(30, 12), (5, 30), lambda x: x.flatten(0, 1)),
        (lambda: nn.Conv1d(30, 12, 1), (30, 5), lambda x: x.mT.flatten(0, 1)),
        (lambda: nn.Conv2d(30, 12, 1), (30, 2, 3), lambda x: x.movedim(1, -1).flatten(0, 2)),
    ],
    ids=["vectors", "tokens", "signals", "maps"],
)
def test_scores_match_an_independent_svcca(build, shape, rows):
    a, b, loader = nn.Sequential(build(), nn.ReLU()), nn.Sequential(build(), nn.ReLU()), noise(256, *shape)
    expected = reference(*(rows(tiny.run(model, loader.dataset.tensors[0])) for model in (a, b)))
    assert lx.layer_similarity(a, b, loader).scores["1"] == pytest.approx(expected, abs=1e-4)


def test_a_rotation_is_no_change():
    a = nn.Sequential(nn.Linear(30, 12), nn.Linear(12, 12))
    b = copy.deepcopy(a)
    b[1].weight.data = 3 * torch.linalg.qr(torch.randn(12, 12)).Q @ a[1].weight.data
    assert lx.layer_similarity(a, b, noise(200, 30)).scores == pytest.approx({"0": 1, "1": 1}, abs=1e-4)


@pytest.mark.parametrize("examples", [20, 64, 256])
@pytest.mark.parametrize("positions", [(), (6,)], ids=["vectors", "repeated_tokens"])
def test_few_examples_of_a_wide_layer_are_no_false_match(examples, positions):
    a, b = (nn.Sequential(nn.Embedding(examples, 300)) for _ in range(2))
    ids = torch.arange(examples).reshape(-1, *(1 for _ in positions)).expand(-1, *positions)
    result = lx.layer_similarity(a, b, tiny.loader(ids, ids))
    assert result.scores["0"] < 0.5 and f"top {examples // 10} directions" in result.verdict()


def test_too_few_examples_are_refused():
    with pytest.raises(lx.ExtendError, match="only chance"):
        lx.layer_similarity(tiny.mlp(), tiny.mlp(), data(12))


def test_padding_does_not_count():
    a = tiny.bert()
    b = copy.deepcopy(a)
    b.bert.embeddings.word_embeddings.weight.data[0] = 9 * torch.randn(16)
    scores = lx.layer_similarity(a, b, tiny.loader(*tiny.texts(64, 3))).scores
    assert "bert.encoder.layer.2" in scores and min(scores.values()) > 0.9999


def test_constant_and_diverged_layers():
    live, dead, broken = (nn.Sequential(nn.Linear(8, 4)) for _ in range(3))
    nn.init.zeros_(dead[0].weight), nn.init.constant_(broken[0].weight, torch.nan)
    result = lx.layer_similarity([live, dead], dead, data())
    assert result.history == {"0": [0, 1]}
    assert lx.layer_similarity(broken, live, data()).to_dict()["scalars"] == {"svcca/0": None}


def test_the_callback_follows_each_epoch_through_a_resume():
    def run(**options):
        torch.manual_seed(0)
        module = Classifier(
            nn.Sequential(nn.Linear(8, 6).requires_grad_(False), nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 3)), lr=0.1
        )
        follow, saver = lx.LayerConvergence(), ModelCheckpoint(".", "{epoch}", save_top_k=-1)
        trainer = tiny.trainer(callbacks=[follow, saver], max_epochs=3, enable_checkpointing=True)
        trainer.fit(module, data(), data(64, 1), **options)
        return module, follow.result, trainer.callback_metrics

    module, result, logged = run()
    earlier = copy.deepcopy(module)
    earlier.load_state_dict(torch.load("epoch=1.ckpt")["state_dict"])
    assert result.scores == pytest.approx(lx.layer_similarity(earlier, module, data(64, 1)).scores, abs=1e-5)
    assert result.times == [3, 6, 9] and min(result.history["net.0"]) > 0.9999 > result.history["net.2"][0]
    assert logged["svcca/net.2"] == pytest.approx(result.scores["net.2"])
    assert result.plot().axes[0].images[0].get_array().shape == (4, 3)
    assert run(ckpt_path="epoch=0.ckpt")[1].history == result.history


def test_validations_within_an_epoch_add_readings():
    follow = lx.LayerConvergence(["net.4"])
    tiny.trainer(callbacks=[follow], val_check_interval=1).fit(Classifier(), data(), data(64, 1))
    assert follow.result.times == [1, 2, 3] and list(follow.result.history) == ["net.4"]
