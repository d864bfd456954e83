"""Rows are run apart only if they do not depend on their batch, and whatever is given up is logged once."""

import pytest
import torch
from torch import nn

import lightning_extend as lx
from lightning_extend.activations.rowwise import Rowwise
from lightning_extend.batches import Inputs
from tests import tiny
from tests.activations.fits import agree, fit


def verified(function, *tensors, **named):
    def work(inputs):
        return [inputs.run(function)]

    rowwise = Rowwise(work)
    rowwise.verify(nn.Identity(), Inputs(tensors, named), work, True)
    return rowwise


MIXERS = {
    "max": lambda x: x / x.max(),
    "absolute max": lambda x: x / x.abs().max(),
    "mean": lambda x: x - x.float().mean(0),
    "sum": lambda x: x + x.sum(0),
}
BATCHES = {
    "twins first": lambda: torch.rand(5, 6)[[0, 0, 1, 2, 3, 4]],
    "copies": lambda: torch.rand(1, 6).repeat(4, 1),
    "one row": lambda: torch.rand(1, 6),
    "the same largest value": lambda: torch.rand(4, 6).index_fill(1, torch.tensor(0), 1),
    "pixels": lambda: torch.randint(255, (4, 6)).index_fill(1, torch.tensor(0), 255).byte(),
    "copies of ids": lambda: torch.randint(2, 99, (1, 6)).repeat(4, 1),
}


@pytest.mark.parametrize("batch", BATCHES)
def test_a_dependence_on_the_batch_is_seen_in_any_first_batch(batch, caplog):
    assert verified(lambda x: x / x.amax(1, keepdim=True), BATCHES[batch]()).apart
    assert not caplog.records
    for name, mixer in MIXERS.items():
        assert not verified(mixer, BATCHES[batch]()).apart, name
    assert caplog.text.count("another result alone than in a batch") == len(caplog.records) == len(MIXERS)


def test_a_dependence_on_the_batch_is_seen_under_padding():
    def scaled(x, attention_mask):
        return (x * attention_mask).sum(1, keepdim=True) / x.max()

    mask = (torch.arange(6) < torch.tensor([[6], [3], [5]])).long()
    assert not verified(scaled, torch.rand(3, 6).index_fill(1, torch.tensor(0), 1) * mask, attention_mask=mask).apart


def test_rows_of_zeros_prove_nothing(caplog):
    assert not verified(MIXERS["mean"], torch.zeros(4, 6)).apart
    assert "no two different rows" in caplog.text


class Scaled(nn.Module):
    def forward(self, x):
        return x / x.abs().max()


@pytest.mark.parametrize("mixer", [Scaled(), nn.BatchNorm1d(8, track_running_stats=False)])
def test_twins_do_not_get_a_base_that_mixes_rows_cached(mixer):
    base = nn.Sequential(mixer, nn.Linear(8, 8), nn.Linear(8, 3))
    x, y = tiny.blobs(128, 3)
    x[1] = x[0]
    train = tiny.loader(x, y, shuffle=True)
    assert agree(fit(base, train, cache=False), fit(base, train), x, 0)


def test_a_slower_plan_is_reported(caplog):
    plan = verified(lambda x: x.view(len(x), -1), torch.rand(2, 3, 4, 4)).plan
    assert not plan.channels_last
    plan = verified(lambda x, attention_mask: x.mean(1), torch.rand(2, 6), attention_mask=torch.ones(2, 6)).plan
    assert not plan.along
    layout, padding = caplog.messages
    assert "channels-last layout, because the model raised RuntimeError" in layout
    assert "leaving out the padding" in padding


def test_an_input_without_rows_is_reported(caplog):
    assert not verified(torch.mul, torch.rand(4, 6), torch.rand(6)).apart
    assert "does not have a row for each example" in caplog.text


def test_a_later_batch_that_does_not_split_is_reported_once(caplog):
    rowwise = verified(lambda x, name=None: x + 1, torch.rand(4, 6))
    batch = Inputs((torch.rand(4, 6),), {"name": "text"})
    assert all(torch.equal(rowwise(batch, batch)[0], batch.args[0] + 1) for _ in range(2))
    assert len(caplog.records) == 1


class Failing:
    """Doubles its input, but raises on its next call once it has an error."""

    error = None

    def __call__(self, x):
        error, self.error = self.error, None
        if error is not None:
            raise error
        return 2 * x


def test_a_piece_that_fails_is_run_whole_and_reported(caplog):
    model, batch = Failing(), Inputs((torch.rand(4, 6),), {})
    rowwise = verified(model, *batch.args)
    model.error = IndexError("too short")
    assert torch.equal(rowwise(batch, batch)[0], 2 * batch.args[0]) and not rowwise.reshapes
    assert caplog.messages == [
        "Gave up running batches in pieces, because the model raised IndexError (too short) on one."
    ]


def cpu_allocation_error():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    return caught.value


@pytest.mark.parametrize("make", [KeyboardInterrupt, MemoryError, torch.OutOfMemoryError, cpu_allocation_error])
def test_an_interrupt_or_a_lack_of_memory_is_not_swallowed(make):
    model, batch, error = Failing(), Inputs((torch.rand(4, 6),), {}), make()
    rowwise = verified(model, *batch.args)
    for attempt in (lambda: rowwise(batch, batch), lambda: verified(model, *batch.args)):
        model.error = error
        with pytest.raises(type(error)):
            attempt()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_an_ordinary_fit_gives_nothing_up(family, caplog):
    make, data = tiny.FAMILIES[family]
    train, val = tiny.loader(*data(48, 3), 16, shuffle=True), tiny.loader(*data(48, 3, seed=1), 8)
    for extension in (lx.Head(hidden=[8]), lx.LoRA()):
        fit(make().eval(), train, val, epochs=3, extension=extension)
    assert "Gave up" not in caplog.text
