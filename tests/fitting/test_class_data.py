"""A class that is rare in traffic, few examples under augmentation, and labels of another numbering."""

import pytest
import torch
from sklearn.metrics import f1_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import lightning_extend as lx
from tests import digits, tiny
from tests.digits import TEST, TRAIN, add, mean, only, predicted


def skewed(n, seed):
    """Overlapping classes, of which the last is 0.5%."""
    generator = torch.Generator().manual_seed(seed)
    centres = torch.randn(4, 16, generator=torch.Generator().manual_seed(5))
    y = torch.multinomial(torch.tensor([0.9, 0.07, 0.025, 0.005]), n, True, generator=generator)
    return centres[y] + 1.7 * torch.randn(n, 16, generator=generator), y


@pytest.mark.parametrize("solver", ["auto", "gradient"])
def test_share_makes_a_rare_class_precise(solver):
    data, (x, y) = skewed(8000, 0), skewed(50_000, 1)
    base = tiny.trained(nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 3)), *only(data, range(3)))

    def found(**options):
        module = lx.AddClasses(base, ["rare"], solver=solver, **options)
        batches = list(zip(*(part.split(250) for part in data), strict=True))
        tiny.trainer(max_epochs=8).fit(module, DataLoader(batches, None))
        return predicted(module, x)

    default, rare = found(), found(share=0.005)
    assert mean(y[rare == 3] == 3) > max(0.5, mean(y[default == 3] == 3) + 0.2)
    assert mean(rare[y == 3] == 3) > 0.2
    assert mean(default == y) < mean(predicted(base, x) == y) <= mean(rare == y)


@pytest.mark.parametrize("share", [0, 0.5, 5])
def test_shares_must_leave_room_for_the_old_classes(share):
    with pytest.raises(lx.ExtendError, match="share="):
        lx.AddClasses(digits.base(8), ["8", "9"], share=share)


def shifted(x):
    """Each digit moved by up to a pixel each way."""
    padded, corners = F.pad(x.view(-1, 8, 8), (1, 1, 1, 1)), torch.randint(3, (len(x), 2)).tolist()
    return torch.stack([image[i : i + 8, j : j + 8].flatten() for image, (i, j) in zip(padded, corners, strict=True)])


class Shifting(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return shifted(x[None])[0], y


@pytest.fixture(scope="module")
def tolerant():
    """A base that was trained on shifted digits."""
    torch.manual_seed(0)
    x, y = only(TRAIN, range(9))
    return tiny.trained(digits.base(), shifted(x.repeat(5, 1)), y.repeat(5), steps=100)


def viewed(module, dataset, epochs):
    """Fits the module, and returns how many distinct inputs its base saw, and how many in all."""
    seen = []
    hook = nn.modules.module.register_module_forward_pre_hook(
        lambda layer, args: seen.append(args[0]) if getattr(layer, "in_features", None) == 64 else None
    )
    with hook:
        tiny.trainer(max_epochs=epochs).fit(module, DataLoader(dataset, 32, shuffle=True))
    return len(torch.cat(seen).unique(dim=0)), sum(map(len, seen))


@pytest.mark.parametrize("kind", ["classes", "output"])
def test_few_examples_are_read_in_several_views(tolerant, kind):
    data, x, y = only(TRAIN, range(10), 8), shifted(TEST[0].repeat(4, 1)), TEST[1].repeat(4)

    def fitted(epochs):
        if kind == "classes":
            module = lx.AddClasses(tolerant, ["9"])
        else:
            module = lx.AddOutput(tolerant, 10, "multiclass", extension=lx.Head())
        distinct, _ = viewed(module, Shifting(*data), epochs)
        scores = tiny.run(module, x)
        return distinct, f1_score(y == 9, (scores if kind == "classes" else scores.new).argmax(1) == 9)

    (one, plain), (three, _), (many, better) = fitted(1), fitted(3), fitted(50)
    assert one < 2 * 80 < three < 4 * 80 < many
    assert better > plain + 0.05


def test_fixed_data_are_read_once_however_many_epochs(tolerant):
    data = TensorDataset(*only(TRAIN, range(10), 20))
    once, many = (viewed(lx.AddClasses(tolerant, ["9"]), data, epochs)[1] for epochs in (1, 50))
    assert 200 <= once <= many < 300


NUMBERINGS = {
    "only the last one moves": [0, 1, 2, 3, 4, 5, 6, 7, 9, 8],
    "shuffled": [3, 7, 0, 9, 5, 1, 8, 2, 4, 6],
    "the new name sorts first": [1, 2, 3, 4, 5, 6, 7, 8, 9, 0],
    "only the last few move": [0, 1, 2, 3, 4, 5, 7, 8, 9, 6],
}


@pytest.mark.parametrize("solver", ["auto", "gradient"])
@pytest.mark.parametrize("numbering", NUMBERINGS)
def test_labels_of_another_numbering_stop_the_fit(numbering, solver):
    (x, y), ids = TRAIN, NUMBERINGS[numbering]
    with pytest.raises(lx.ExtendError, match="another numbering") as error:
        add(digits.base(), "9", (x, torch.tensor(ids)[y]), solver=solver)
    assert any(f"the label {label} is its class {digit} " in str(error.value) for digit, label in enumerate(ids))


@pytest.mark.parametrize("solver", ["auto", "gradient"])
@pytest.mark.parametrize("weakness", ["untrained", "damaged"])
def test_a_weak_base_is_no_error(weakness, solver):
    base = digits.base()
    if weakness == "untrained":
        base[2].reset_parameters()
    else:
        base[2].weight.data += 2 * base[2].weight.std() * torch.randn_like(base[2].weight)
    x, y = only(TRAIN, range(9))
    assert mean(predicted(base, x) == y) < 0.6
    assert add(base, "9", TRAIN, solver=solver).fitted


@pytest.mark.parametrize("each", [1, 2, 3])
def test_a_handful_of_old_examples_does_not_silence_the_class(each):
    x, y = only(TRAIN, range(9))
    for start in range(0, 400, 80):
        old = only((x[start:], y[start:]), range(9), each)
        data = tuple(map(torch.cat, zip(old, only(TRAIN, [9]), strict=True)))
        assert digits.recall(add(digits.base(), "9", data), [9]) > 0.5


@pytest.mark.parametrize("solver", ["auto", "gradient"])
def test_copies_of_an_example_do_not_cover_its_class(solver):
    old, new = only(TRAIN, range(9), 1), only(TRAIN, [9])
    data = tuple(torch.cat([*[few] * 20, many]) for few, many in zip(old, new, strict=True))
    module = add(digits.base(), "9", data, epochs=3, solver=solver)
    assert len(module.containment.unseen) == 9
    assert digits.taken(module, digits.strangers()) < 0.05


@pytest.mark.parametrize("solver", ["auto", "gradient"])
def test_a_log_softmax_base_leaves_faint_inputs_alone_too(solver):
    module = add(nn.Sequential(*digits.base(), nn.LogSoftmax(1)), "9", TRAIN, epochs=10, solver=solver)
    assert digits.taken(module, 0.15 * only(TEST, range(9))[0]) < 0.05 and digits.recall(module, [9]) > 0.7


def test_a_class_that_finds_little_of_its_own_says_so(capsys):
    add(digits.base(), "9", TRAIN)
    assert "finds only" not in capsys.readouterr().out
    # Traffic that holds the new class makes the budget shut it out.
    traffic = torch.cat([TEST[0], only(TEST, [9])[0] + 0.01])
    module = add(digits.base(), "9", TRAIN, old_traffic=traffic, max_cannibalisation=0.01)
    assert digits.recall(module, [9]) < 0.25
    assert "finds only" in " ".join(capsys.readouterr().out.split()) and module.containment.status() == "warn"
