"""An audit table's way back into the data, through the command."""

import json
from pathlib import Path

import pytest
import yaml

import lightning_extend as lx
from lightning_extend.cli import main
from lightning_extend.data import TextTable, transformers_model
from tests import files

OLD = ["negative", "positive"]
HEADER = ("id", "label", "corrected_label")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return files.save_text_model(tmp_path_factory.mktemp("bert"), OLD)


@pytest.fixture
def run(folder):
    """Runs a command on a job with 60 rows of train and 11 of test. Five and three of them hide a query."""
    for split, count, hidden, seed in [("train", 20, 5, 0), ("test", 4, 3, 1)]:
        rows = [(text, "negative") for text in files.sentences(2, hidden, seed + 5)]
        files.write_table(f"{split}.csv", rows + files.text_rows(OLD, count, seed))
    files.write_table("known.csv", [(text, "query") for text in files.sentences(2, 15, 2)])
    base = {"class_path": "lightning_extend.data.transformers_model", "init_args": {"name": folder}}
    data = {"train": ["train.csv", "known.csv"], "test": "test.csv"}
    config = {
        "model": {"class_path": "lightning_extend.AddClasses", "init_args": {"base": base, "new_classes": ["query"]}},
        "data": {"class_path": "lightning_extend.data.TextTable", "init_args": data},
        "trainer": {"max_epochs": 1, "accelerator": "cpu", "enable_progress_bar": False, "logger": False},
    }
    Path("job.yaml").write_text(yaml.safe_dump(config))
    return lambda command, *options: main([command, "--config", "job.yaml", *options])


def type_under(column, ids):
    rows = files.read_table("audit.csv")
    typed = [row | {column: "query"} if row["id"] in ids else row for row in rows]
    files.write_table("audit.csv", [row.values() for row in typed], list(rows[0]))


def test_a_review_typed_under_label_is_refused_until_it_is_moved(run, capsys):
    assert run("audit", "--table=audit.csv") == 0
    type_under("label", ["train.csv:2", "train.csv:3"])
    assert run("fit", "--data.corrections=audit.csv") == 2
    assert capsys.readouterr().err.count("type its class under corrected_label") == 2
    type_under("corrected_label", ["train.csv:2", "train.csv:3"])
    assert run("fit", "--data.corrections=audit.csv") == 0
    assert capsys.readouterr().out.count("Corrections changed the label of 2 of the 60 rows of train.") == 1


def test_the_audit_and_the_gate_say_that_test_rows_are_reviewed(run, capsys):
    assert run("audit", "--table=audit.csv") == 0
    assert "holds 11 rows of test" in capsys.readouterr().out
    type_under("corrected_label", ["train.csv:2", "test.csv:2", "test.csv:3", "test.csv:4"])
    assert run("fit", "--data.corrections=audit.csv") == 0
    assert run("compare", "--data.corrections=audit.csv") == 0
    assert "rest on 3 corrected rows of test" in capsys.readouterr().out
    assert json.loads(Path("runs/job/compare.json").read_text())["corrected_rows"] == 3


def test_test_rows_can_be_kept_out_of_an_audit(run):
    assert run("audit", "--table=audit.csv", "--data.test", "null") == 0
    assert {row["id"].partition(":")[0] for row in files.read_table("audit.csv")} == {"train.csv"}


def corrected_count(folder, label, *tables):
    """The count for one row with that label, under reviews that each give its label and corrected_label."""
    paths = [files.write_table(f"{i}.csv", [("a.csv:2", *cells)], HEADER) for i, cells in enumerate(tables)]
    data = TextTable(files.write_table("a.csv", [("w1", label)]), corrections=paths, val_fraction=0)
    data.attach(lx.AddClasses(transformers_model(folder), ["query"]))
    return data.corrected_count("train")


@pytest.mark.parametrize(
    ("label", "tables", "count"),
    [
        ("negative", [("NEGATIVE", "")], 0),
        ("1.0", [("1", "")], 0),
        ("negative", [("negative", "Negative")], 0),
        ("query", [("negative", "")], 0),
        ("negative", [("negative", "positive"), ("positive", "")], 1),
        ("negative", [("negative", ""), ("negative", "query")], 1),
    ],
)
def test_other_spellings_and_later_changes_are_no_stray_corrections(folder, label, tables, count):
    assert corrected_count(folder, label, *tables) == count


@pytest.mark.parametrize("tables", [[("positive", "")], [("qeury", "")], [("negative", "positive"), ("query", "")]])
def test_any_class_typed_under_label_is_refused(folder, tables):
    with pytest.raises(lx.ExtendError, match=rf"'{len(tables) - 1}.csv', line 2: label is '{tables[-1][0]}'"):
        corrected_count(folder, "negative", *tables)


def test_an_id_that_names_rows_in_two_splits_is_neither_audited_nor_corrected(run, capsys):
    for name, start in [("train", 0), ("test", 0), ("known", 100)]:
        rows = [(*row.values(), key) for key, row in enumerate(files.read_table(f"{name}.csv"), start)]
        files.write_table(f"{name}.csv", rows, ["text", "label", "key"])
    files.write_table("fixes.csv", [("3", "", "query")], HEADER)
    for command in (["audit"], ["fit", "--data.corrections=fixes.csv"]):
        assert run(*command, "--data.id_column=key") == 2
        assert "also names another row" in capsys.readouterr().err
