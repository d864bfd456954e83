import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

import lightning_extend as lx
from lightning_extend.reporting.figures import render
from lightning_extend.reporting.terminal import show
from tests import tiny
from tests.users import Plain

NAMES = [
    "<script>document.title='hit'</script>",
    '"><img src=x onerror="document.title=\'hit\'">',
    "</td></table>{{ 7*7 }} &amp; 'q'",
    "[/b] $\\x{$ 100%",
    "猫 قطة बिल्ली 🐈",
]
CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)

# Opens the report in a frame, uses it as a reader would, and writes down what it saw.
DRIVER = """<iframe src="report.html" width="1200" height="800"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, table = [...page.querySelectorAll("table")].at(-1);
  const header = (name) => [...table.tHead.rows[0].cells].find((cell) => cell.textContent === name);
  const column = (name) => [...table.tBodies[0].rows].filter((row) => !row.hidden)
    .map((row) => row.cells[header(name).cellIndex].textContent);
  const sorted = (name) => (header(name).querySelector("button").click(), column(name));
  const seen = {names: column("class"), down: sorted("lost"), up: sorted("lost"), byName: sorted("class")};
  const search = [...page.querySelectorAll("input")].at(-1);
  if (search) { search.value = "猫"; search.dispatchEvent(new Event("input")); }
  Object.assign(seen, {
    filtered: column("class"), title: page.title, scripts: page.scripts.length,
    images: [...page.images].map((image) => image.naturalWidth > 0),
    verdict: page.querySelector("#verdict").innerText,
    verdictEnds: page.querySelector("#verdict").getBoundingClientRect().bottom,
    height: page.body.scrollHeight, width: page.documentElement.scrollWidth,
    requests: frames[0].performance.getEntriesByType("resource").length,
  });
  document.querySelector("pre").textContent = JSON.stringify(seen);
};
</script>"""


def browse():
    Path("driver.html").write_text('<meta charset="utf-8">' + DRIVER, encoding="utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--allow-file-access-from-files", "--dump-dom"]
    flags += [f"--user-data-dir={Path('profile').resolve()}"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    done = subprocess.run([CHROMIUM, *flags, Path("driver.html").resolve().as_uri()], capture_output=True, timeout=120)
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", done.stdout.decode(), re.DOTALL)[1]))


def models(classes):
    """The inputs are the old logits. The new model moves them, and its last class takes from each but the second."""
    y = torch.arange(20 * classes) % classes
    x = torch.randn(len(y), classes - 1) + 4 * torch.eye(classes)[y, :-1]
    new = nn.Linear(classes - 1, classes)
    new.weight.data, new.bias.data = torch.eye(classes, classes - 1), 0.1 * torch.randn(classes)
    new.bias.data[-1] = 3.3
    return nn.Identity(), new, tiny.loader(x[y != 1], y[y != 1], 4096)


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
@pytest.mark.parametrize("classes", [5, pytest.param(1000, marks=pytest.mark.slow)])
def test_the_page_in_a_browser(classes):
    names, (old, new, loader) = NAMES + [f"class {i}" for i in range(5, classes)], models(classes)
    callbacks = [lx.Report("report.html"), lx.Cannibalisation(classes - 1, old, names), lx.LogitDrift(reference=old)]
    tiny.trainer(callbacks=callbacks).validate(Plain(new), loader, verbose=False)
    seen = browse()
    assert (seen["title"], seen["scripts"], seen["requests"]) == ("Model change report", 1, 0)
    assert sorted(seen["names"]) == sorted(names) and seen["images"] == [True, True]
    assert re.search("old outputs moved.*go to a new class.*Untested.* 1 of", seen["verdict"], re.DOTALL)
    assert seen["verdictEnds"] < 800 and seen["height"] < 3000 and seen["width"] <= 1200
    for order, reverse in [("down", True), ("up", False)]:
        assert seen[order][-2:] == ["–", "–"]  # the new class and the untested one
        shares = [float(text.rstrip("%")) for text in seen[order][:-2]]
        assert shares == sorted(shares, reverse=reverse) and len(set(shares)) > 1
    if classes > 5:
        assert [name for name in seen["byName"] if name.startswith("class")] == names[5:]
        assert seen["filtered"] == [NAMES[-1]]


@pytest.mark.filterwarnings("error")
def test_names_stay_text_in_a_terminal_a_figure_and_a_notebook(capsys):
    result = lx.compare(*models(7), class_names=["\x1b[2Jtwo\nlines", "twin", "twin", *NAMES[3:], "a" * 300, NAMES[0]])
    show(result)
    for text in (capsys.readouterr().out, repr(result)):
        assert "\x1b" not in text and all(name in text for name in ["\\x1b[2Jtwo\\nlines", "twin (2)", NAMES[3]])
    assert NAMES[3] in render(result.plot(), "svg").decode()
    assert result.plot()._repr_png_().startswith(b"\x89PNG")
    shown = result._repr_html_()
    assert "Table, 7 rows<" in shown.replace("\n", "")
    assert "<script" not in shown and "&lt;script&gt;" in shown and "data:image/svg+xml" in shown


def test_shows_the_modules_own_results_and_what_was_not_measured():
    base = tiny.trained(tiny.mlp(), *tiny.blobs(90, 3), steps=20)
    module, data = lx.AddClasses(base, ["d"], max_cannibalisation=0.1), tiny.loader(*tiny.blobs(200, 4))
    tiny.trainer(callbacks=[lx.Report("deep/er/report.html")]).fit(
        module, data, tiny.loader(*tiny.blobs(200, 4, seed=1))
    )
    page = html.unescape(Path("deep/er/report.html").read_text())
    assert module.results[0].verdict() in page and "Not measured" in page and "Untested: Cannibalisation" in page


def test_a_failed_run_replaces_the_earlier_page():
    old, new, loader = models(5)
    Path("report.html").write_text("all is well")
    with pytest.raises(lx.ExtendError, match="no class is new"):
        tiny.trainer(callbacks=[lx.Cannibalisation(5, old), lx.Report("report.html")]).validate(Plain(new), loader)
    assert re.search("did not finish.*no class is new", Path("report.html").read_text())


@pytest.mark.parametrize(("path", "message"), [(".", "is a folder"), ("report.html", "nothing to show")])
def test_refuses_before_the_run(path, message):
    _, new, loader = models(5)
    with pytest.raises(lx.ExtendError, match=message):
        tiny.trainer(callbacks=[lx.Report(path)]).validate(Plain(new), loader)
