import pytest
import torch
from torch import nn

from lightning_extend.batches import bind
from lightning_extend.graph.cut import find_cut
from lightning_extend.graph.survey import Survey
from tests import tiny


class Stem(nn.Linear):
    """It hands on a second value, which a cut does not record."""

    def forward(self, x):
        return super().forward(x), x.sum()


class Net(nn.Module):
    def __init__(self, use_second):
        super().__init__()
        self.stem, self.a, self.b, self.head = Stem(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.use_second = use_second

    def forward(self, x):
        x, second = self.stem(x)
        return self.head(self.use_second(self.b(self.a(x)), second))


def cut_of(model):
    return find_cut(Survey(model, bind(model, tiny.blobs(2, 2)[0])), "a", "head:input")


def test_a_cut_records_only_what_is_needed_and_says_nothing(caplog):
    assert cut_of(Net(lambda x, second: x)) == {"skipped": {"stem": 2, "a": 0}, "recorded": ["a"]}
    assert not caplog.messages


@pytest.mark.parametrize(
    ("use_second", "reason"),
    [(torch.add, "raised TypeError"), (lambda x, second: x if second is None else x + second, "'head:input' changes")],
)
def test_a_cut_that_is_given_up_is_reported_once(use_second, reason, caplog):
    assert cut_of(Net(use_second)) == {"skipped": {}, "recorded": []}
    assert len(caplog.messages) == 1 and reason in caplog.text and "up to 'a'" in caplog.text
