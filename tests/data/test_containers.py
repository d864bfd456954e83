"""The same rows in every container."""

import datetime
import gzip
import json
import pickle
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml

import lightning_extend as lx
from lightning_extend.cli import main
from lightning_extend.data import ImageFolder, TextTable, compression, containers, transformers_model
from lightning_extend.data.labels import Classes
from tests import files, tiny

OLD = ["negative", "positive"]
TYPED = ["t.jsonl", "t.jsonl.gz", "t.parquet", "t.xlsx", "frame", "dataset"]
CONTAINERS = ["t.csv", "t.csv.gz", "t.csv.bz2", "t.csv.xz", "t.csv.zip", "t.csv.zst", *TYPED]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return files.save_text_model(tmp_path_factory.mktemp("bert"), OLD)


@pytest.fixture(scope="module")
def bert(folder):
    return transformers_model(folder)


def held_in(name, **columns):
    """The columns as their own library writes that container."""
    frame = pd.DataFrame(columns)
    if name == "frame":
        return frame.set_axis(range(len(frame), 0, -1))  # A filtered frame's index is not its positions.
    if name == "dataset":
        return pytest.importorskip("datasets").Dataset.from_pandas(frame)
    if name.endswith(".zst"):
        with pa.CompressedOutputStream(name, "zstd") as file:
            file.write(frame.to_csv(index=False).encode())
    elif ".csv" in name:
        frame.to_csv(name, index=False)
    elif ".jsonl" in name:
        frame.to_json(name, orient="records", lines=True)
    elif name.endswith(".parquet"):
        frame.to_parquet(name)
    else:
        frame.to_excel(name, index=False)
    return name


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save("t.xlsx")
    return "t.xlsx"


def written(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def cells(source, split="train", **options):
    return [(row.content, *row.labels) for row in TextTable(**{split: source}, **options).rows(split)]


def targets(source, module, **options):
    data = TextTable(source, val_fraction=0, **options)
    data.attach(module)
    return [target for _, target in data.examples("train")]


def fitted_scores(bert, source, **options):
    torch.manual_seed(0)
    module = lx.AddClasses(bert, ["query"])
    tiny.trainer().fit(module, TextTable(source, **options))
    return module(dict(files.bert_tokenizer()(files.sentences(2, 5, 7), padding=True, return_tensors="pt")))


@pytest.mark.parametrize("name", CONTAINERS)
def test_awkward_rows_arrive_unchanged(name):
    texts = ["NA", "null", "007", "2024-01-02", 'a, "b"\nc', " café 日本\u2028語 "]
    source = held_in(name, other=[None] * 6, Label=["None", "nan", "a", "b", "1", "d"], ID=range(6), Text=texts)
    rows = TextTable(source, id_column="id").rows("train")
    assert [row.content for row in rows] == [text.strip() for text in texts]
    assert [row.labels[0] for row in rows] == ["None", "nan", "a", "b", "1", "d"]
    assert [row.id for row in rows] == list("012345")


@pytest.mark.parametrize("name", TYPED)
def test_every_container_gives_the_model_of_the_csv_file(bert, name):
    rows = files.text_rows([*OLD, "query"], 15)
    texts, labels = zip(*rows, strict=True)
    expected = fitted_scores(bert, files.write_table("a.csv", rows))
    assert torch.equal(fitted_scores(bert, held_in(name, text=texts, label=labels)), expected)


@pytest.mark.parametrize("name", TYPED)
def test_numbers_and_gaps(name):
    source = held_in(name, text=["a", "b", "c"], label=[1.0, None, 2.5], flag=[True, False, True])
    expected = [("a", "1", "True"), ("b", "", "False"), ("c", "2.5", "True")]
    assert cells(source, label_column=["label", "flag"]) == expected


def test_the_missing_values_of_pandas_are_blank():
    frame = pd.DataFrame({"text": list("abcde"), "label": [pd.NA, pd.NaT, np.float32("nan"), None, np.int64(3)]})
    assert [label for _, label in cells(frame)] == ["", "", "", "", "3"]


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx", "frame"])
def test_dates(name):
    days = [datetime.datetime(2024, 1, 2), datetime.datetime(2024, 1, 2, 3, 4)]
    assert cells(held_in(name, text=days), "predict") == [("2024-01-02",), ("2024-01-02 03:04:00",)]


def test_a_whole_number_finds_its_class_however_either_is_written():
    assert [Classes(["1.0", "2.0"], 2, {}).find(label) for label in ("1", "2")] == [0, 1]
    assert Classes(["1", "2"], 2, {}).find("2.0") == 1
    assert Classes(OLD, 2, {1.0: "negative"}).find("1") == 0


def test_json_lines_keep_long_ids_mixed_types_and_line_numbers():
    lines = [{"text": 12, "label": 1, "id": 2**60 + 1}, {"id": "b", "text": "x"}]
    source = written("t.jsonl", "\r\n\r\n".join(map(json.dumps, lines)))
    found = [row[:4] for row in TextTable(source, id_column="id").rows("train")]
    assert found == [(str(2**60 + 1), "'t.jsonl', line 1", "12", ("1",)), ("b", "'t.jsonl', line 3", "x", ("",))]


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet", "frame", "dataset"])
def test_lists_of_labels(bert, name):
    module = lx.AddOutput(bert, ["a", "b", "c"], "multilabel")
    source = held_in(name, text=list("xyz"), label=[["c", "a"], [], ["b"]])
    assert targets(source, module) == [[1, 0, 1], [0, 0, 0], [0, 1, 0]]
    with pytest.raises(lx.ExtendError, match="a 0 or 1 for each class"):
        targets(held_in(name, text=list("xy"), label=[[0, 0, 1], [1, 0, 1]]), module)


@pytest.mark.parametrize("as_parquet", [False, True])
def test_class_labels_join_by_name(bert, as_parquet):
    datasets = pytest.importorskip("datasets")
    names = datasets.ClassLabel(names=["query", "positive", "negative"])
    features = datasets.Features(text=datasets.Value("string"), label=names, tags=datasets.List(names))
    columns = {"text": list("wxyz"), "label": [0, 1, 2, -1], "tags": [[0, 1], [2], [], []]}
    source = datasets.Dataset.from_dict(columns, features).select([3, 2, 0]).with_format("torch")
    if as_parquet:
        source.to_parquet("t.parquet")
        source = "t.parquet"
    assert cells(source) == [("z", ""), ("y", "negative"), ("w", "query")]
    assert cells(source, label_column="tags")[2] == ("w", "query|positive")
    with pytest.raises(lx.ExtendError, match="row 0: the label is empty"):
        targets(source, lx.AddClasses(bert, ["query"]))


def test_a_workbook_as_people_keep_it():
    table = [["Tickets"], [], [None, "Label", "Text"], [None, "x", "a_x000D_\nb"], [], [None, "Label", "Text"]]
    source = workbook(Notes=[["Read me"]], March=[*table, ["=1+1", "y", 5]])
    found = [(row.id, row.content, *row.labels) for row in TextTable(source).rows("train")]
    assert found == [("t.xlsx:4", "a\r\nb", "x"), ("t.xlsx:7", "5", "y")]


def test_several_sheets_must_be_named():
    source = workbook(March=[["text", "label"], ["a", "x"]], April=[["text", "label"], ["b", "y"]])
    with pytest.raises(lx.ExtendError, match="each of the sheets 'March', 'April'"):
        cells(source)
    rows = TextTable([{"path": source, "sheet": sheet} for sheet in ("April", "March")]).rows("train")
    assert [(row.id, row.content) for row in rows] == [("t.xlsx[April]:2", "b"), ("t.xlsx[March]:2", "a")]
    with pytest.raises(lx.ExtendError, match="Set sheet to one of .*'April'"):
        cells({"path": source, "sheet": "May"})


@pytest.mark.parametrize("result", ["x", ""])
def test_a_formula_gives_its_saved_result(result):
    with zipfile.ZipFile(workbook(A=[["text", "label"], ["a", "=C2"]])) as old, zipfile.ZipFile("u.xlsx", "w") as new:
        for name in old.namelist():
            saved = f'<c r="B2" t="str"><f>C2</f><v>{result}</v></c>'
            new.writestr(name, re.sub(r'<c r="B2">.*?</c>', saved, old.read(name).decode()))
    assert cells("u.xlsx") == [("a", result)]


def zipped(*names):
    with zipfile.ZipFile("t.zip", "w") as archive:
        for name in names:
            archive.writestr(name, '{"text": "a", "label": "x"}')
    return "t.zip"


def test_an_archive_is_read_as_its_one_table():
    assert cells(zipped("data/t.jsonl", "__MACOSX/data/._t.jsonl")) == [("a", "x")]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: written("t.jsonl", '{"text": "a"}\n{"text": '), "'t.jsonl', line 2: cannot read the JSON"),
        (lambda: written("t.json", '[{"text": "a"}]'), "line 1: the line holds a list. Write one JSON object"),
        (lambda: written("t.jsonl", '{"body": "a", "label": 1}'), "line 1: there is no column 'text', only 'body'"),
        (lambda: written("t.jsonl", '{"text": "a", "tag": 1}'), "No line of 't.jsonl' has 'label'"),
        (lambda: written("t.jsonl", '{"text": ["a"], "label": 1}'), "line 1: 'text' holds a value of the type list"),
        (lambda: written("t.jsonl", '{"text": "a", "label": ["x|y"]}'), "line 1: 'label' lists 'x.y'"),
        (lambda: written("t.jsonl", r'{"text": "a\ud83d", "label": 1}'), "line 1: 'text' holds half of a character"),
        (lambda: written("t.parquet", "text,label\n"), "Cannot read 't.parquet' as Parquet"),
        (lambda: written("t.xlsx", "text,label\n"), "Cannot read 't.xlsx' as a workbook"),
        (lambda: written("t.csv.gz", gzip.compress(b"text,label\na,x\n")[:-9]), "Cannot unpack 't.csv.gz'"),
        (lambda: written("t.csv.zst", "text,label\n"), "Cannot unpack 't.csv.zst'"),
        (lambda: written("t.pkl.gz", gzip.compress(pickle.dumps([]))), "a .pkl file, which is not read"),
        (lambda: zipped("a.jsonl", "b.jsonl"), "'t.zip' holds 'a.jsonl', 'b.jsonl', and not one table"),
        (lambda: workbook(A=[["text", "label"], ["=A1", "x"]]), "row 2: the cell A2 is a formula with no saved"),
        (lambda: workbook(A=[["text", "label"], ["a", "#N/A"]]), "row 2: the cell B2 shows the error #N/A"),
        (lambda: workbook(A=[["body", "label"]]), "'t.xlsx' has no sheet with the columns 'text', 'label'"),
        (lambda: held_in("t.parquet", text=["a", None], label=["x", "y"]), "'t.parquet', row 1: 'text' is empty"),
        (lambda: held_in("frame", text=[], label=[]), r"'train\[0\]' has no rows"),
        (lambda: held_in("frame", text=["a"], Text=["b"], label=["x"]), "two columns are named 'text'"),
        (lambda: ["one text", "and another"], "is a list of texts, so it has no 'label'"),
        (lambda: {"train": 1, "test": 2}, "has the keys 'train', 'test'. Give one table"),
        (lambda: {"path": held_in("t.csv", text=["a"]), "sheet": "A"}, "has no sheets"),
        (lambda: 5, r"train\[0\] is a int"),
    ],
)
def test_bad_input_is_named(source, message):
    with pytest.raises(lx.ExtendError, match=message):
        cells(source())


@pytest.mark.parametrize("name", ["t.csv.gz", "t.csv.zip", "t.csv.zst", "t.parquet", "t.xlsx"])
def test_the_size_limit_counts_what_a_small_file_unpacks_to(name, monkeypatch):
    monkeypatch.setattr(compression, "MAX_TABLE_BYTES", 100_000)
    assert Path(held_in(name, text=["a" * 1000] * 200, label=["x"] * 200)).stat().st_size < 20_000
    with pytest.raises(lx.ExtendError, match="over the limit"):
        cells(name)


def test_parquet_has_a_limit_on_rows(monkeypatch):
    monkeypatch.setattr(containers, "MAX_ROWS", 2)
    pq.write_table(pa.table({"text": list("aaa")}), "t.parquet")
    with pytest.raises(lx.ExtendError, match="limit of 2 rows"):
        cells("t.parquet", "predict")


@pytest.mark.parametrize(("name", "needed"), [("t.parquet", "pyarrow"), ("t.xlsx", "openpyxl")])
def test_a_missing_library_names_the_extra(name, needed, monkeypatch):
    monkeypatch.setitem(sys.modules, needed, None)
    with pytest.raises(lx.ExtendError, match=f"needs {needed}. Install this package with its 'tables' extra"):
        cells(written(name, ""))


TEXTS = ['"so" good, really', "no", "long " * 100 + "text"]


@pytest.mark.parametrize(
    "source",
    [
        lambda: TEXTS,
        lambda: [{"data": TEXTS[:1]}, {"data": TEXTS[1:]}],
        lambda: pd.Series(TEXTS),
        lambda: np.array(TEXTS),
        lambda: written("t.txt", "\r\n\r\n".join(TEXTS)),
        lambda: written("t.txt.gz", gzip.compress("\n".join(TEXTS).encode())),
        lambda: files.write_table("t.txt", [(0, text) for text in TEXTS], ["n", "text"]),
    ],
)
def test_old_traffic_takes_plain_texts(source):
    assert cells(source(), "old_traffic") == [(text,) for text in TEXTS]


@pytest.mark.parametrize("paths", [["last week.csv"], ["traffic"], ["a text " * 100, "see a.csv"]])
def test_a_list_that_may_be_of_paths_is_never_read_as_texts(paths):
    with pytest.raises(lx.ExtendError, match="no table at .*{'data':"):
        cells(paths, "old_traffic")


def test_plain_texts_give_the_model_that_a_table_of_them_gives(bert):
    texts = [text for text, _ in files.text_rows(OLD, 20)]
    new = {"data": files.sentences(2, 20), "label": "query"}
    expected = fitted_scores(bert, new, old_traffic=held_in("t.csv", text=texts))
    assert torch.equal(fitted_scores(bert, new, old_traffic=texts), expected)


@pytest.mark.parametrize("line", ["please call, text, or email", "Text"])
def test_a_text_that_looks_like_a_header_costs_no_row(line):
    texts = ["Hi there", line, "Thanks, bye"]
    with pytest.raises(lx.ExtendError, match="line 2: .* may be a header or a text"):
        cells(written("t.txt", "\n".join(texts)), "predict")
    assert cells(written("t.txt", "\n".join(["text", *texts])), "predict") == [(text,) for text in texts]


def test_without_a_header_a_comma_does_not_cut_a_line():
    texts = ["Hi, where is my card", "Thanks, bye"]
    assert cells(written("t.txt", "\n".join(texts)), "predict", header=False, text_column=0) == [(x,) for x in texts]


@pytest.mark.parametrize("kind", [tuple, list])
def test_rows_in_a_list_are_not_read_as_texts(kind):
    with pytest.raises(lx.ExtendError, match="may be rows"):
        cells([kind(["a b", "x"]), kind(["c d", "y"])], "old_traffic")


@pytest.mark.parametrize(("label", "message"), [("1|0|0", "a 0 or 1 for each"), (["1", None], "a missing label")])
def test_flags_and_gaps_are_not_read_as_ids(bert, label, message):
    with pytest.raises(lx.ExtendError, match=message):
        targets(pd.DataFrame({"text": ["w1"], "label": [label]}), lx.AddOutput(bert, 3, "multilabel"))


def test_a_workbook_keeps_a_text_that_looks_like_an_escape():
    assert cells(workbook(A=[["text"], ["my_x0041_var"]]), "predict") == [("my_x0041_var",)]


def test_a_datasets_column_is_read_and_its_transform_is_refused():
    data = pytest.importorskip("datasets").Dataset.from_dict({"text": TEXTS})
    assert cells(data["text"], "predict") == [(text,) for text in TEXTS]
    with pytest.raises(lx.ExtendError, match="has a transform"):
        cells(data.with_transform(lambda rows: rows), "predict")


def test_a_text_file_with_tabs_is_a_table():
    with pytest.raises(lx.ExtendError, match="no header with the columns 'text'"):
        cells(written("t.txt", "body\tlabel\na\tx\n"), "old_traffic")


@pytest.mark.parametrize(
    "source",
    [
        lambda: written("t.tsv", "0\t1\nx\ta, b\n"),
        lambda: written("t.csv", '0,1\nx,"a, b"\n'),
        lambda: written("t.csv", "0;1\nx;a, b\n"),
        lambda: workbook(A=[[0, 1], ["x", "a, b"]]),
        lambda: held_in("t.parquet", p=["0", "x"], q=["1", "a, b"]),
        lambda: held_in("frame", p=["0", "x"], q=["1", "a, b"]),
    ],
)
def test_columns_by_position(source):
    assert cells(source(), header=False, text_column=1, label_column=0) == [("1", "0"), ("a, b", "x")]


@pytest.mark.parametrize(
    ("content", "text_column", "message"),
    [
        ("x,a\ny,b\nz,c,d\n", 1, "line 3: the row has more cells"),
        ("Title\nx,a\ny,b\n", 1, "line 1: the row has fewer cells"),
        ("x,a\n", 2, "no column '2', only '0', '1'"),
        ("x;a,b\n", 1, "could be separated by any of"),
        ("x,a\n", "text", "no column is named 'text'"),
    ],
)
def test_unclear_positions_are_refused(content, text_column, message):
    with pytest.raises(lx.ExtendError, match=message):
        cells(written("t.csv", content), header=False, text_column=text_column, label_column=0)


def test_without_a_header_a_text_file_is_a_table_only_if_it_has_columns():
    for content in ("x,a\ny,b\n", "a\nb\n"):
        assert cells(written("t.txt", content), "predict", header=False, text_column=1) == [("a",), ("b",)]


def test_a_position_is_not_the_name_of_a_numbered_output(bert):
    options = {"header": False, "text_column": 2, "label_column": [1, 0]}
    assert targets(written("t.csv", "5,7,w1\n"), lx.AddOutput(bert, 2, "regression"), **options) == [[7, 5]]


def test_pairs_are_tokenized_together_and_differ_by_either_text(bert):
    data = TextTable(predict=held_in("frame", a=["w1 w2", "w1 w2"], b=["w3", "w4"]), text_column=["a", "b"])
    data.attach(bert)
    batch = next(iter(data.predict_dataloader()))
    assert batch["input_ids"].tolist() == [[2, 6, 7, 3, 8, 3], [2, 6, 7, 3, 9, 3]]
    assert batch["token_type_ids"][0].tolist() == [0, 0, 0, 0, 1, 1]
    first, second = data.rows("predict")
    assert first.content_key != second.content_key and first.checksum != second.checksum
    with pytest.raises(lx.ExtendError, match="row 0: 'b' is empty"):
        cells(held_in("frame", a=["w1"], b=[None]), "predict", text_column=["a", "b"])


def test_images_may_be_listed_in_any_table():
    files.write_folder("photos", {"daisy": 0}, 1)
    in_file = held_in("photos/t.parquet", path=["daisy/0.png"], label=["daisy"])
    in_memory = held_in("frame", path=["photos/daisy/0.png"], label=["daisy"])
    rows = ImageFolder([in_file, in_memory]).rows("train")
    assert [(row.root / row.content, row.labels) for row in rows] == [(Path("photos/daisy/0.png"), ("daisy",))] * 2


def test_a_job_on_pairs_by_position_with_a_review_in_a_workbook(folder, capsys):
    rows = [(label, "w30", text) for text, label in files.text_rows([*OLD, "query"], 15)]
    held_in("t.parquet", **dict(zip("abc", zip(*rows, strict=True), strict=True)))
    workbook(March=rows[::3], April=rows)
    base = {"class_path": "lightning_extend.data.transformers_model", "init_args": {"name": folder}}
    data = {"train": "t.parquet", "test": {"path": "t.xlsx", "sheet": "March"}}
    data |= {"header": False, "text_column": [1, 2], "label_column": 0}
    config = {
        "model": {"class_path": "lightning_extend.AddClasses", "init_args": {"base": base, "new_classes": ["query"]}},
        "data": {"class_path": "lightning_extend.data.TextTable", "init_args": data},
        "trainer": {"max_epochs": 1, "accelerator": "cpu", "enable_progress_bar": False, "logger": False},
    }
    job = ["--config", written("job.yaml", yaml.safe_dump(config))]
    assert main(["audit", *job, "--table=audit.csv"]) == 0
    review = pd.read_csv("audit.csv", dtype=str).set_index("id")
    assert review.content["t.parquet:0"] == f"w30\n{rows[0][2]}"
    review.loc["t.parquet:0", "corrected_label"] = "query"
    review.to_excel("audit.xlsx")
    for command in ("fit", "compare", "export"):
        assert main([command, *job, "--data.corrections=audit.xlsx"]) == 0
    assert "changed the label of 1 of the 45 rows of train" in capsys.readouterr().out
