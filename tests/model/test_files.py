"""Saves and loads that meet in one folder."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from lightning_extend import ExtendError
from lightning_extend.model import storage

FOLDER = Path("saved")


def save(number):
    storage.write(FOLDER, {"format": storage.FORMAT, "number": number}, {"x": torch.full((3,), number)})


def load():
    description, tensors = storage.read(FOLDER)
    assert tensors["x"].tolist() == [description["number"]] * 3
    return description["number"]


def interrupted(action, step, other):
    """Runs ``action``, and all of ``other`` before its ``step``-th line in storage.py. False if it has fewer lines."""
    steps = itertools.count()

    def trace(frame, event, arg):
        if frame.f_code.co_filename != storage.__file__:
            return None
        if event == "line" and next(steps) == step:
            other()
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(previous)
    return next(steps) > step


@pytest.mark.parametrize("other", [0, 1, 2], ids=["as before", "the same", "a third"])
def test_one_of_two_saves_survives_whole_wherever_they_meet(other):
    survivors = set()
    for step in itertools.count():
        save(0)
        if not interrupted(lambda: save(1), step, lambda: save(other)):
            break
        survivors.add(load())
        assert len(list(FOLDER.iterdir())) == 2
    assert survivors == {1, other}


def test_a_load_gets_the_old_or_the_new_save_wherever_they_meet():
    found = []
    for step in itertools.count():
        save(0)
        if not interrupted(lambda: found.append(load()), step, lambda: save(1)):
            break
        save(0)
        interrupted(lambda: save(1), step, lambda: found.append(load()))
    assert set(found) == {0, 1}


def test_many_saves_and_loads_at_once():
    save(0)
    start = threading.Barrier(6)

    def work(number):
        start.wait()
        for _ in range(30):
            save(number % 2)
            assert load() in (0, 1)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    save(2)
    assert load() == 2 and len(list(FOLDER.iterdir())) == 2


def test_a_load_writes_nothing_and_a_save_removes_only_its_own_files():
    save(0)
    (FOLDER / "weights-mine.safetensors").touch()
    save(1)
    changed = FOLDER.stat().st_mtime_ns
    assert load() == 1 and FOLDER.stat().st_mtime_ns == changed
    assert (FOLDER / "weights-mine.safetensors").exists()


def test_a_file_that_another_program_holds_open_on_windows(monkeypatch):
    """There a file can be neither replaced nor moved while it is being read."""
    save(0)
    replace, refusals = Path.replace, iter(range(3))

    def refusing(source, target):
        if source.suffix == ".safetensors" or (target.suffix == ".json" and next(refusals, None) is not None):
            raise PermissionError
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", refusing)
        save(1)
    assert load() == 1
    save(2)
    assert len(list(FOLDER.iterdir())) == 2


def test_weights_that_stay_missing_are_reported():
    save(0)
    next(FOLDER.glob("*.safetensors")).unlink()
    with pytest.raises(ExtendError, match="weights-.* is missing"):
        load()
