"""Solving the rows of new classes, and then containing them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...extensions.head import Head
from ...graph.modes import device_of, full_precision
from ...model.containment import rows_of
from ...runtime.ranks import gather
from ...solvers.softmax import fit_softmax
from ...tasks import MISSING
from ..features import Features, solve_alone
from . import replay
from .containing import ContainmentBuilder, lift
from .counts import ENOUGH, ClassCounts
from .problem import ClassProblem
from .sampling import ClassSample
from .strays import BLENDS, STRAYS_WEIGHT, make_strays

STRAYS_TAKEN = 0.03  # Rows that take no more of the strays are left as they are.
CHUNK = 4096


def solve_classes(problem: ClassProblem, features: Features, counts: ClassCounts) -> ContainmentBuilder | None:
    """Solves the extension, and contains it if its classes compete with a classifier's."""
    extension, rows = problem.addition.extension, features.columns(spare=BLENDS)
    if problem.goal.replay:
        labels = rows["y"].masked_fill(rows["traffic"], MISSING)
        replay.store(problem.model, rows["x"], labels, rows["keys"], problem.goal.replay, problem.trainer)
    if not problem.needs_containment:
        if isinstance(extension, Head):
            _RowSolver(problem, rows, counts).solve(relative=False)
        else:
            solve_alone(extension, rows, problem.earlier_extensions, problem.trainer)
        return None

    containing, sample = ContainmentBuilder(problem, counts), ClassSample.of(rows, problem)
    if isinstance(extension, Head):
        if containing.needs_regions and problem.goal.is_exact:
            _soften(extension, rows["x"], sample)
            # Against a lone look-alike, the base's logits for all the other classes are only noise.
            containing.relative = counts.old_shown == 1 and not counts.traffic.any()
        solver = _RowSolver(problem, rows, counts)
        solver.solve(containing.relative)
        if containing.needs_strays:
            solver.leave_strays(containing, sample, features)
    else:
        solve_alone(extension, rows, problem.earlier_extensions, problem.trainer)
    _contain(problem, containing, sample)
    return containing


def _soften(head: Head, features: Tensor, sample: ClassSample) -> None:
    """Rows that need not be linear tell new classes apart better if no large feature outweighs the others."""
    assert sample.x is not None
    head.plan["knee"] = float(f"{sample.x.abs().mean():.3g}") or 1.0
    for part in features.split(CHUNK):
        part.copy_(head.softened(part))


class _RowSolver:
    """Solves a linear head on the extracted rows."""

    def __init__(self, problem: ClassProblem, rows: dict[str, Tensor], counts: ClassCounts) -> None:
        assert isinstance(problem.addition.extension, Head)
        self.problem, self.counts, self.head = problem, counts, problem.addition.extension
        self.x, self.y, self.old_logits = rows["x"], rows["y"], rows["old"]
        self.old_or_new = (self.y - problem.num_old + 1).clamp(min=0)  # All old classes are 0, and the new ones follow.
        self.l2: float | None = None  # The penalty of rows that were solved against frozen old logits.

        labelled, traffic = counts.weights(as_given=problem.goal.share is not None)
        # Further views of a class share its weight.
        labelled = labelled * counts.drawn / counts.viewed.clamp(min=1e-12)
        self.weight = torch.where(rows["traffic"], traffic[self.y], labelled[self.y] * rows["weight"])
        folds = rows["keys"]
        scant_old = counts.has_old_rows and not counts.defended().any()
        scant_new = (counts.examples[problem.num_old :] < ENOUGH).all()
        if problem.needs_containment and (scant_old or scant_new):
            # With next to nothing to hold out on one side, cross-validation votes for rows that are all bias.
            folds = torch.zeros_like(folds)
        self.options: dict[str, Any] = {"weight": self.weight, "folds": folds, "distributed": problem.distributed}

    def solve(self, relative: bool) -> None:
        x, new = self.x, self.problem.num_new
        if self.problem.goal.trainable == "classifier":
            self._solve_old_rows_too()
        elif relative:
            weight, bias = fit_softmax(x, self.old_or_new, classes=new + 1, **self.options).parameters()
            self.head.set_rows(weight[1:] - weight[0], bias[1:] - bias[0])
        elif self.counts.has_old_rows:
            layer: Any = fit_softmax(x, self.old_or_new, fixed_logits=self.old_logits, classes=new + 1, **self.options)
            self.head.set_rows(layer.weight, layer.bias)
            self.l2 = layer.l2
        elif new > 1:
            among_new = (self.y - self.problem.num_old).clamp(min=0)
            self.head.set_rows(*fit_softmax(x, among_new, classes=new, **self.options).parameters())
        else:  # Its region alone decides.
            self.head.set_rows(x.new_zeros(1, x.shape[1]), x.new_zeros(1))

    def _solve_old_rows_too(self) -> None:
        """All rows are anchored to the base's own, and the new ones to their mean."""
        problem, x, y = self.problem, self.x, self.y
        weight, bias = rows_of(problem.state.original.final_layer, x)
        assert bias is not None
        own, earlier, new = len(weight), self.old_logits.shape[1], problem.num_new
        anchor = nn.Linear(x.shape[1], own + new, device="meta")
        anchor.weight = nn.Parameter(torch.cat([weight, weight.mean(0).expand(new, -1)]))
        anchor.bias = nn.Parameter(torch.cat([bias, bias.mean().expand(new)]))
        # The classes of earlier additions stay fixed, and the solver wants those first.
        y = torch.where(y < own, y + earlier, torch.where(y < own + earlier, y - own, y))
        fixed = self.old_logits if earlier else None
        solved = fit_softmax(x, y, fixed_logits=fixed, classes=len(problem.names), anchor=anchor, **self.options)
        layer = problem.model.final_layer
        layer.weight.copy_(solved.weight[:own].reshape(layer.weight.shape))
        layer.bias.copy_(solved.bias[:own])
        self.head.set_rows(solved.weight[own:], solved.bias[own:])

    def leave_strays(self, containing: ContainmentBuilder, sample: ClassSample, features: Features) -> None:
        """Solves plain rows again if they take inputs of no class, with made-up ones as further old rows."""
        if self.l2 is None:
            return
        problem = self.problem
        with full_precision(sample.top):
            strays, old = make_strays(containing, sample)
            new = F.linear(strays, *(part.to(strays) for part in self.head.rows()))
        if (new.amax(1) - containing.for_rarity > old.amax(1)).sum() <= STRAYS_TAKEN * BLENDS:
            return
        total = sum(gather(float(self.weight.sum()), problem.trainer))
        of_new = sum(gather(float(self.weight[self.y >= problem.num_old].sum()), problem.trainer))
        added = STRAYS_WEIGHT * of_new / problem.num_new
        each = added / len(strays)
        if not problem.trainer.is_global_zero:  # Every rank has made the same ones.
            strays, old = strays[:0], old[:0]
        layer = fit_softmax(
            features.extended(self.x, strays),
            F.pad(self.old_or_new, (0, len(strays))),
            self.l2 * total / (total + added),
            fixed_logits=torch.cat([self.old_logits, old.logsumexp(1, keepdim=True).to(self.old_logits)]),
            weight=F.pad(self.weight, (0, len(strays)), value=each),
            classes=problem.num_new + 1,
            distributed=problem.distributed,
        )
        self.head.set_rows(layer.weight, layer.bias)


def _contain(problem: ClassProblem, containing: ContainmentBuilder, sample: ClassSample) -> None:
    assert sample.x is not None
    addition, top = problem.addition, sample.top
    if problem.goal.trainable == "classifier":
        top = F.linear(sample.x, *rows_of(problem.model.final_layer, sample.x)).amax(1)
    if containing.relative:
        top = torch.zeros_like(top)
    containing.fit(sample)
    scores = [addition.score([x.to(device_of(addition))], None) + addition.withheld for x in sample.x.split(CHUNK)]
    margins = torch.cat(scores).cpu().float() - top[:, None]
    if containing.is_alone:
        raised = lift(margins[sample.y >= problem.num_old].amax(1))
        addition.calibration.offset.add_(raised)
        margins += raised
    containing.separate(margins, sample.y)
    if not containing.needs_regions and not addition.withheld.any():
        problem.state.set_containment(None)
