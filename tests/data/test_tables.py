"""Tables as people save them, and labels as people write them."""

import csv
import math
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_extend.data import compression, tables
from lightning_extend.data.containers import read_table
from lightning_extend.data.labels import Classes, LabelReader
from lightning_extend.data.rows import Row, held_out
from lightning_extend.data.sources import Source
from lightning_extend.errors import ExtendError
from lightning_extend.tasks import MULTICLASS, task_named

CLEAN = [["a, b; c", "x"], ['say "café"\nnow', "y"]]


def read(content, columns=("text", "label"), **options):
    Path("t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return tables.TableReader(**options).read(Path("t.csv"), columns)


def saved(separator=",", header=("text", "label"), end="\n"):
    return end.join([separator.join(header), f'"a, b; c"{separator}x', f'"say ""café""\nnow"{separator}y']) + end


@pytest.mark.parametrize(
    "content",
    [
        saved(),
        saved(";"),
        saved("\t"),
        saved("|"),
        saved(", "),
        saved(end="\r\n"),
        saved(end="\r"),
        saved(end=",,\n"),
        saved(end="\n\n , \n"),
        saved(header=(" Text", "LABEL ")),
        "\ufeff" + saved(),
        "sep=;\n" + saved(";"),
        "Tickets, March\n\n" + saved(),
        saved() + "text,label\n",
        'Label,n,Text\nx,1,"a, b; c"\ny,2,"say ""café""\nnow"',
    ],
)
def test_saved_forms_give_the_clean_rows(content):
    assert [cells for _, cells in read(content)] == CLEAN


def test_lines_count_title_rows_and_breaks_inside_cells():
    assert [line for line, _ in read('title\ntext,label\n"a\nb",x\n\nc,y\n')] == [3, 6]


def test_options_for_what_cannot_be_guessed():
    assert [cells for _, cells in read(saved().encode("cp1252"), encoding="cp1252")] == CLEAN
    assert read('text\tlabel\n"so" good\tx\n', quoted=False) == [(2, ['"so" good', "x"])]
    assert read("text\nyes, please\ntext\n", ["text"]) == [(2, ["yes, please"]), (3, ["text"])]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (saved().encode("cp1252"), "CSV UTF-8"),
        (saved().encode("utf-16"), "utf-16"),
        ("", "no header"),
        ("text,label\n", "no rows"),
        ("sentence,label\na,x\n", "'sentence,label'"),
        ("text,label,Label\na,x,y\n", "two columns are named 'label'"),
        ("text,label\na,x\nb, c,y\n", "line 3: the row has more cells"),
        ('text,label\na,x\n"b,y\nc,x\n', "line 3: cannot read the row"),
    ],
)
def test_bad_tables_name_the_file_and_cause(content, message):
    with pytest.raises(ExtendError, match=message) as error:
        read(content)
    assert "t.csv" in str(error.value)


def test_size_limits():
    before = csv.field_size_limit()
    assert len(read("text,label\n" + "a" * 200_000 + ",x\n")[0][1][0]) == 200_000
    assert csv.field_size_limit() == before
    with Path("t.csv").open("wb") as file:
        file.truncate(compression.MAX_TABLE_BYTES + 1)
    with pytest.raises(ExtendError, match="limit of 2 GiB"):
        read_table(Source(Path("t.csv"), "t.csv"), tables.Columns(["text"]), tables.TableReader())


def test_written_text_is_never_a_formula():
    cells = ["=1+1", " +1", "-A1", "@SUM(1)", "a;=1", "a\n=1", "plain - text", -0.5]
    with tables.create_table(Path("out.csv"), ["=h"]) as file:
        tables.write_rows(file, [[cell] for cell in cells])
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        found = [row[0] for row in csv.reader(file)]
    assert found == ["'=h", "'=1+1", "' +1", "'-A1", "'@SUM(1)", "a;'=1", "a\n'=1", "plain - text", "-0.5"]


def test_the_reader_loads_without_torch_or_the_optional_libraries():
    heavy = {"torch", "pandas", "pyarrow", "openpyxl", "datasets"}
    code = f"import sys, lightning_extend.data.reviews; sys.exit(bool({heavy} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)


NAMES = ["crane", "Cardigan, corgi", "cardigan", "crane", "hip, rose hip", "card_arrival", "new"]


@pytest.mark.parametrize(
    ("label", "index"),
    [
        ("cardigan", 2),
        ("CORGI", 1),
        ("Rose  Hip", 4),
        ("Card Arrival", 5),
        ("NEW", 6),
        ("5", 5),
        ("2.0", 2),
        ("Big", 3),
    ],
)
def test_labels_find_their_class(label, index):
    assert Classes(NAMES, 6, {"big": 3}).find(label) == index


@pytest.mark.parametrize(
    ("label", "ids", "message"),
    [
        ("crane", True, r"class 0 \('crane'\) or 3 .*label_map"),
        ("card_arival", True, "not a class; the nearest are 'card_arrival'"),
        ("6", True, "out of range: only 0 to 5.*'new'"),
        ("-1", True, "out of range"),
        ("2", False, "another source's id"),
    ],
)
def test_unclear_labels_are_refused(label, ids, message):
    with pytest.raises(ExtendError, match=message):
        Classes(NAMES, 6, {}).find(label, ids)


def test_a_name_that_is_a_number_rules_out_ids():
    stars = Classes(["1", "2", "3"], 3, {})
    assert stars.find("1") == 0
    with pytest.raises(ExtendError, match="another source's id"):
        stars.find("0")


def test_imagenet_names():
    from timm.data import ImageNetInfo

    classes = Classes(ImageNetInfo().label_descriptions(), 1000, {})
    assert [classes.find(label) for label in ("Daisy", "tench", "n02012849", "n03126707")] == [985, 0, 134, 517]
    with pytest.raises(ExtendError, match="134.* or 517"):
        classes.find("crane")
    with pytest.raises(ExtendError, match="not a class"):
        Classes(NAMES, 6, {}).find("n01440764")


@pytest.mark.parametrize(
    ("task", "columns", "cells", "target"),
    [
        ("regression", ["p", "q"], ["1.5", ""], [1.5, math.nan]),
        ("regression", ["B", "a"], ["1", "-2e1"], [-20, 1]),
        ("multilabel", ["label"], ["B | a"], [1, 1]),
        ("multilabel", ["label"], [""], [0, 0]),
        ("multilabel", ["b"], ["0"], [math.nan, 0]),
        ("multilabel", ["b", "a"], ["TRUE", "no"], [0, 1]),
    ],
)
def test_targets(task, columns, cells, target):
    reader = LabelReader(task_named(task), columns, Classes(["a", "b"], 2, {}))
    assert reader.read(cells) == pytest.approx(target, nan_ok=True)


@pytest.mark.parametrize(("task", "cell"), [("regression", "1,5"), ("regression", "inf"), ("binary", "maybe")])
def test_unclear_values_are_refused(task, cell):
    with pytest.raises(ExtendError, match=repr(cell)):
        LabelReader(task_named(task), ["label"], Classes(["a"], 1, {})).read([cell])


def test_the_split_is_stratified_seeded_and_blind_to_order():
    pairs = [(Row("", "", f"{kind} {i}"), kind) for kind, n in enumerate([100, 10, 1]) for i in range(n)]

    def held(pairs, seed=0):
        flags = held_out(*zip(*pairs, strict=True), MULTICLASS, 0.2, seed)
        return sorted((kind, row.content) for (row, kind), flag in zip(pairs, flags, strict=True) if flag)

    assert [kind for kind, _ in held(pairs)] == [0] * 20 + [1] * 2
    assert held(pairs) == held(pairs[::-1]) != held(pairs, seed=1)
    assert held(pairs * 2) == sorted(held(pairs) * 2)
