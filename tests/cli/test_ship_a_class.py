"""The commands of docs/ship-a-class.md, on a tiny stand-in for Banking77."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path

from lightning_extend.cli import main
from tests import files

ROOT = Path(__file__).parents[2]
INTENTS = ["Refund_not_showing_up", "card_arrival", "cancel_transfer", "request_refund"]


def test_the_whole_job(monkeypatch, capsys):
    from transformers import pipeline

    Path("examples").symlink_to(ROOT / "examples")
    files.save_text_model("sentence-transformers/all-MiniLM-L6-v2", INTENTS)  # a folder is tried before the hub
    for seed, (split, count) in enumerate({"train": 330, "test": 30}.items()):
        refunds = [(f"={text}", INTENTS[3]) for text in files.sentences(3, 60, seed)]  # each looks like a formula
        files.write_table(f"banking77/{split}.csv", files.text_rows(INTENTS[:3], count, seed) + refunds)

    commands = re.findall(r"^```bash\n(.*)\n```", (ROOT / "docs/ship-a-class.md").read_text(), re.MULTILINE)
    for program, *args in map(shlex.split, commands):
        if program == "python":
            monkeypatch.setattr(sys, "argv", args)
            runpy.run_path(args[0], run_name="__main__")
        else:
            before = {path: path.read_bytes() for path in Path("bank").glob("*.csv")}
            assert main(args) == 0
            assert all(path.read_bytes() == content for path, content in before.items())

    reviewed = files.read_table("runs/banking77/audit.csv")
    assert sum(row["corrected_label"] == "request_refund" for row in reviewed[:60]) >= 40  # of 45 hidden
    assert not any(row["content"].startswith("=") for row in reviewed)
    assert 0 < json.loads(Path("runs/banking77/thresholds.json").read_text())["thresholds"] < 1
    served = pipeline("text-classification", "runs/banking77/native")
    assert served("=" + files.sentences(3, 1, seed=2)[0])[0]["label"] == "request_refund"

    assert main(shlex.split(commands[1])[1:]) == 2  # a second audit must not replace the review
    assert "may hold a review" in capsys.readouterr().err
