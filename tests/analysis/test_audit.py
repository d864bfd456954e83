import json

import pytest
import torch
from sklearn.metrics import average_precision_score

import lightning_extend as lx
from tests import tiny


def part(x, rows):
    return {key: value[rows] for key, value in x.items()} if isinstance(x, dict) else x[rows]


def job(family="mlp", homes=1, known=8):
    """A base, a history in which class 3 is filed under ``homes`` old classes, known examples, and the truth."""
    make, data = tiny.FAMILIES[family]
    base = tiny.trained(make(), *data(45, 3), steps=15)
    x, y = data(240, 4, seed=1)
    filed = y.where(y < 3, torch.arange(240) // 4 % homes)
    examples, labels = data(4 * known, 4, seed=2)
    return base, tiny.loader(x, filed), tiny.loader(part(examples, labels == 3), labels[labels == 3]), y == 3


@pytest.mark.parametrize(("family", "homes"), [("mlp", 1), ("mlp", 3), ("cnn", 1), ("bert", 2)])
def test_hidden_rows_rank_first_and_the_base_is_untouched(family, homes):
    base, history, examples, hidden = job(family, homes)
    before = {name: value.clone() for name, value in base.train().state_dict().items()}
    audit = lx.audit_labels(base, history, examples)
    assert average_precision_score(hidden, audit.scores) > 0.9
    assert base.training and all(torch.equal(before[name], value) for name, value in base.state_dict().items())


def test_one_known_example_is_a_start():
    base, history, examples, hidden = job(known=1)
    assert average_precision_score(hidden, lx.audit_labels(base, history, examples).scores) > 0.8


def test_features_on_disk_give_the_same_scores():
    base, history, examples, _ = job()
    spooled = lx.audit_labels(base, history, examples, memory=0)
    torch.testing.assert_close(spooled.scores, lx.audit_labels(base, history, examples).scores)


def test_the_table_has_the_loaders_ids_best_first():
    base, history, examples, hidden = job()
    x, y = history.dataset.tensors
    batches = [{"input": x, "label": y, "id": [f"row{i}" for i in range(240)]}]
    audit = lx.audit_labels(base, batches, examples)
    first = json.loads(json.dumps(audit.to_dict()))["table"][0]
    assert first["id"] == f"row{audit.scores.argmax()}" and hidden[audit.scores.argmax()]
    assert torch.equal(audit.predictions, tiny.run(base, x).argmax(1)) and torch.equal(audit.labels, y)
    assert "filed under 0" in audit.verdict() and first["id"] in repr(audit) and audit.plot().axes


@pytest.mark.parametrize("rows", [slice(1), slice(4), slice(0, None, 4)])
def test_classes_with_one_row_or_none(rows):
    base, history, examples, _ = job()
    x, y = history.dataset[rows]
    assert lx.audit_labels(base, [(x, y)], examples).scores.isfinite().all()


def test_unlabelled_history_and_an_extended_base():
    base, _, _, _ = job()
    module = lx.AddClasses(base, ["fourth"])
    tiny.trainer(limit_val_batches=0).fit(module, tiny.loader(*tiny.blobs(120, 4)))
    x, y = tiny.blobs(300, 5, seed=3)
    audit = lx.audit_labels(module.export(), [x[50:]], [x[:50][y[:50] == 4]])
    assert average_precision_score(y[50:] == 4, audit.scores) > 0.9 and audit.class_names[3] == "fourth"


def test_bad_input():
    base, history, examples, _ = job()
    x, y = history.dataset.tensors
    for batches, known, message in [
        (history, [], "examples` has no rows"),
        ([], examples, "history` has no rows"),
        ([(x, y + 1)], examples, "label 3 is out of range"),
        ([(x, x)], examples, "one class id"),
        ([(x * torch.nan, y)], examples, "NaN"),
    ]:
        with pytest.raises(lx.ExtendError, match=message):
            lx.audit_labels(base, batches, known)


def test_shuffled_rows_need_ids():
    base, history, examples, _ = job()
    x, y = history.dataset.tensors
    with pytest.raises(lx.ExtendError, match="shuffled"):
        lx.audit_labels(base, tiny.loader(x, y, shuffle=True), examples)
    indexed = torch.utils.data.DataLoader(list(zip(x, y, range(240), strict=True)), 32, shuffle=True)
    audit = lx.audit_labels(base, indexed, examples)
    assert sorted(audit.ids) == list(range(240)) and torch.equal(audit.labels, y[audit.ids])
