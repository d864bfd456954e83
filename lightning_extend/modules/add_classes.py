"""More classes for a classifier."""

from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from operator import length_hint
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..batches import Inputs, ModelIO
from ..errors import ExtendError
from ..extensions.extension import Extension, Site
from ..extensions.head import Head
from ..graph.classifier import ReturnsProbabilities, class_axis, class_rows, find_classifier, last_features
from ..graph.modes import evaluating
from ..graph.pooling import token_mask
from ..graph.spool import MEMORY
from ..graph.survey import Survey
from ..graph.taps import INPUT
from ..model.addition import Addition
from ..model.extended import join
from ..model.losses import MISSING, as_target, check_choice, check_labels, task_loss
from ..model.split import Scores, Trainable
from ..reporting.terminal import show
from ..solvers.softmax import fit_logistic, fit_softmax
from .adder import Adder, Solver
from .class_data import Tally, check_names, class_ids
from .class_fit import fit_all_rows, fit_new_rows, labelled_rows, replayed
from .extracted import Extracted
from .feed import Batch, CacheMode
from .loaders import val_loaders
from .optimizers import LRSchedulerCallable, OptimizerCallable
from .ranks import gather
from .sample import Sample

ClassTask = Literal["multiclass", "multilabel"]
NEVER = -1e4  # the score of a class that has seen no data


class AddClasses(Adder):
    """Adds classes to a trained classifier. Old classes keep the ids 0..K-1, and new ones follow in the order given.

    Args:
        base: Any trained classifier, or the export of an earlier addition. It is copied, and never changed.
        new_classes: The names of the classes to add.
        class_names: The old classes' names; by default the base's own. An empty list marks a bare encoder.
        old_traffic: Unlabelled inputs of the old classes, as a loader or a tensor.
        max_cannibalisation: The share of old examples that may go to new classes. It holds on unseen data with 95%
            confidence, and is calibrated on the validation data.
        may_take: Old classes that the new ones may empty.
        replay: How many feature vectors of each class to save, so that the next addition needs no examples of them.
            They derive from your data.
        task: For "multilabel", a target has one column per class, or per new class.
        extension: The trainable part. By default new rows on the classifier's input.
        trainable: "extension" keeps the old logits exact. "classifier" re-fits the old rows too, "all" everything.
        distill: The weight of a loss that holds movable old logits near their old values.
        solver: "auto" solves linear rows to their optimum. "gradient" takes optimizer steps.
        cache: "auto" keys frozen work by the input's content. "dataset" also skips the loader, for fixed data.
        memory: GiB of memory for frozen work. More goes to temporary files.
        optimizer: Makes an optimizer from parameters. By default AdamW with a warm-up and a cosine decay.
        lr_scheduler: Makes a scheduler from the optimizer.
        example: An input to size the extension from, before ``fit``.
        io: Overrides how batches and outputs are read.
    """

    needs_old = True

    def __init__(
        self,
        base: nn.Module,
        new_classes: list[str],
        *,
        class_names: list[str] | None = None,
        old_traffic: Any = None,
        max_cannibalisation: float | None = None,
        may_take: Sequence[str | int] = (),
        replay: int = 0,
        task: ClassTask = "multiclass",
        extension: Extension | None = None,
        trainable: Trainable = "extension",
        distill: float = 0.0,
        solver: Solver = "auto",
        cache: CacheMode = "auto",
        memory: float = MEMORY,
        optimizer: OptimizerCallable | None = None,
        lr_scheduler: LRSchedulerCallable | None = None,
        example: Any = None,
        io: ModelIO | None = None,
    ) -> None:
        check_choice("task", task, ClassTask)
        super().__init__(base, extension, trainable, distill, solver, cache, memory, optimizer, lr_scheduler, io)
        if max_cannibalisation is not None and not 0 < max_cannibalisation < 1:
            raise ExtendError(f"max_cannibalisation={max_cannibalisation} is a share: give 0.01 for 1%.")
        if task == "multilabel" and (max_cannibalisation or replay or old_traffic is not None):
            raise ExtendError("Labels do not compete: drop max_cannibalisation=, replay= and old_traffic=.")
        added = [name for addition in self.original.additions for name in addition.class_names]
        if class_names is not None:
            names = [str(name) for name in class_names]
            if len(set(names)) < len(names) and names != self.original.class_names:
                twice = next(name for name in names if names.count(name) > 1)
                raise ExtendError(f"class_names lists {twice!r} twice. Give each class its own name.")
            self.original.base_names = names[: -len(added)] if added and names[-len(added) :] == added else names
        check_names(self.original.class_names or added, new_classes)
        self.task, self.new_classes = task, list(new_classes)
        self.max_cannibalisation, self.may_take, self.replay = max_cannibalisation, may_take, replay
        self.old_traffic = old_traffic
        self.budget: Any = None
        self._weights: tuple[Tensor, Tensor] | None = None
        self._traffic: Iterator[Any] | None = None
        if example is not None:
            self.build(example)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_traffic": None}

    @property
    def class_names(self) -> list[str] | None:  # type: ignore[override]
        """Old then new. None until the first input, if nobody named the old ones."""
        old = self.original.class_names
        return None if old is None else old + self.new_classes

    @property
    def num_old(self) -> int:
        return len(self.original.class_names or ())

    @property
    def dense(self) -> bool:  # type: ignore[override]
        return bool(self.extension.plan.get("dense"))

    # Structure.

    def heading(self) -> dict[str, Any]:
        return {"name": ", ".join(self.new_classes), "outputs": len(self.new_classes), "classes": self.new_classes}

    @classmethod
    def blank(cls, base: nn.Module, description: dict[str, Any], io: ModelIO) -> Self:
        layout, bare = description["addition"], description["base_names"] == []
        options = {"task": layout["task"], "trainable": layout["trainable"], "class_names": [] if bare else None}
        return cls(base, layout["classes"], io=io, **options)

    def find_site(self, survey: Survey) -> Site:
        original = self.original
        if original.base_names != []:
            try:
                original.classifier = find_classifier(survey, self.io)
            except ExtendError as error:
                if isinstance(error, ReturnsProbabilities) or not hasattr(self._template[0], "solve"):
                    raise
                original.base_names = []
        if original.base_names == [] or original.classifier is None:
            return Site(survey, "")
        count = original.classifier.classes
        original.base_names = original.base_names or [str(index) for index in range(count)]
        if len(original.base_names) != count:
            raise ExtendError(
                f"The base gives {count} scores, but has {len(original.base_names)} class names. "
                "Give class_names= one name for each score."
            )
        if count == 1 and self.task == "multiclass":
            raise ExtendError("The base gives one score, so there is no softmax to join. Use task='multilabel'.")
        check_names(original.class_names or (), self.new_classes)
        class_ids(self.may_take, original.class_names or (), "may_take")
        return Site(survey, last_features(survey, original.classifier), self.io.get_scores(survey.output).ndim > 2)

    def default_extension(self, site: Site) -> Extension:
        return Head()

    def start(self, addition: Addition) -> None:
        addition.calibration.offset.fill_(NEVER)
        assert self.example is not None
        with evaluating(self.model):
            output, found = self.model.record(self.example)
            new = addition(addition.prepare(found, self.example.mask), self.example)
        if self.classifier is not None and new.ndim != self.io.get_scores(output).ndim:
            raise ExtendError(
                f"The base scores each token or pixel, and {type(addition.extension).__name__} does not. "
                "Use a Head on a layer with the same positions, an Adapter or LoRA."
            )

    def remove_class(self, name: str) -> nn.Module:
        """An export without one added class."""
        return self.model.remove_class(name)

    # Labels.

    def _labels(self, target: Tensor, old: Tensor, inputs: Inputs) -> Tensor:
        """A batch's target for the joined scores, or for the new ones alone. Padding has no label."""
        shape, axis, new = list(old.shape), class_axis(old), len(self.new_classes)
        whole = self.task == "multiclass" or target.numel() * shape[axis] != old.numel() * new
        shape[axis] = shape[axis] * whole + new
        target = as_target(target, self.task, tuple(shape))
        if (real := token_mask(old, inputs.mask)) is None:
            return target
        return (
            target.masked_fill(~real, MISSING)
            if self.task == "multiclass"
            else target.masked_fill(~real[..., None], torch.nan)
        )

    def _joined(self, scores: Scores) -> Tensor:
        return scores.new if scores.old is None or not self.num_old else join(scores.old, scores.new)

    def judged(self, scores: Scores, target: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        assert scores.old is not None
        joined, target = self._joined(scores), self._labels(target, scores.old, inputs)
        axis = class_axis(joined)
        return joined if self.task == "multiclass" else joined.narrow(
            axis, -target.shape[axis], target.shape[axis]
        ), target

    def check_target(self, target: Tensor) -> None:
        check_labels(target, self.task, self.num_old + len(self.new_classes))

    def reported(self, scores: Scores) -> dict[str, Any]:
        return {"scores": self._joined(scores)}

    def _tally(self) -> Tally:
        names = self.class_names or []
        return Tally(names, self.num_old, class_ids(self.may_take, names[: self.num_old], "may_take"))

    def _check(self, tally: Tally) -> None:
        tally.merge_ranks()
        # Prototypes answer for their own examples; learned rows must be shown what to leave alone.
        needs_old = self.num_old > 0 and not hasattr(self.extension, "solve")
        tally.check(range(len(self.original.base_names or ()), self.num_old), needs_old)

    def _traffic_loader(self) -> Any:
        traffic, datamodule = self.old_traffic, self.trainer.datamodule  # type: ignore[attr-defined]
        if traffic is None and hasattr(datamodule, "old_traffic_dataloader"):
            traffic = datamodule.old_traffic_dataloader()
        return DataLoader(traffic, 64) if isinstance(traffic, Tensor) else traffic  # type: ignore[arg-type]

    def _scan_traffic(self) -> Iterator[Batch]:
        loader = self._traffic_loader()
        return (
            iter(()) if loader is None or self.task != "multiclass" else self.feed.scan(loader, "Reading old traffic")
        )

    def _predicted(self, old: Tensor, inputs: Inputs) -> Tensor:
        return self._labels(old.argmax(class_axis(old)), old, inputs)

    # The closed-form fit.

    @property
    def solves(self) -> bool:
        if self.trainable != "classifier" or self.classifier is None:
            return super().solves
        layer = self.network.get_submodule(self.classifier.name)
        plain = self.addition.layout.taps == [self.classifier.name + INPUT] and layer.bias is not None
        return super().solves and plain and self.task == "multiclass"

    def solve(self, batches: Iterator[Batch]) -> None:
        data, head, new = Extracted(self.feed, self.memory), self.extension, len(self.new_classes)
        self.addition.calibration.offset.zero_()
        self.addition.calibration.shift.zero_()
        options: dict[str, Any] = {"distributed": self.trainer.world_size > 1}
        if self.task == "multilabel":
            self._solve_labels(batches, data, options)
            return
        tally = self._extract(batches, data)
        self._check(tally)
        if not isinstance(head, Head):
            rows = data.everyone()
            earlier = [addition.extension for addition in self.original.additions if addition.layout.classes]
            head.solve(*(rows[name].to(self.device) for name in ("x", "y", "old")), earlier)  # type: ignore[operator]
        else:
            rows, (labelled, traffic) = data.columns(), tally.weights()
            x, y = rows["x"], rows["y"]
            options |= {"weight": torch.where(rows["traffic"], traffic[y], labelled[y]), "folds": rows["keys"]}
            if self.trainable == "classifier":
                head.set_rows(*fit_all_rows(x, rows["old"], y, self.learned["classifier"], new, **options))
            elif self.num_old:
                head.set_rows(*fit_new_rows(x, rows["old"], y, self.num_old, new, **options).parameters())
            else:
                head.set_rows(*fit_softmax(x, y, classes=new, **options).parameters())
        if self.replay:
            self._store(rows)

    def _extract(self, batches: Iterator[Batch], data: Extracted) -> Tally:
        tally, base = self._tally(), len(self.original.base_names or ())

        def add(x: Tensor, old: Tensor, y: Tensor, keys: Tensor, traffic: bool = False, own: bool = True) -> None:
            if traffic:
                y = tally.label_traffic(old)
            else:
                tally.count(y)
                tally.follow(y, old)
            old = old.to(x.dtype)
            if self.trainable == "classifier":
                old = old[:, base:]
            elif isinstance(self.extension, Head):
                old = old.logsumexp(1, keepdim=True)
            flags = {"traffic": torch.full((len(y),), traffic), "own": torch.full((len(y),), own and not traffic)}
            data.append(x=x, old=old, y=y, keys=keys, **flags)

        for traffic, source in ((False, batches), (True, self._scan_traffic())):
            for batch in source:
                features, _, old = data.frozen(batch)
                if traffic:
                    labels = self._predicted(old, batch.inputs)
                else:
                    self.check_target(labels := self._labels(self.io.get_target(batch.raw), old, batch.inputs))
                x, old, y, examples = labelled_rows(features[0], old, labels)
                add(x, old, y, data.keys(batch)[examples.cpu()], traffic)
        stored = replayed(self.original, self.addition.layout.taps) if isinstance(self.extension, Head) else None
        if stored is not None and self.global_rank == 0:
            add(*stored, torch.arange(len(stored[0])), own=False)
        return tally

    def _store(self, rows: dict[str, Tensor]) -> None:
        """Keeps ``replay`` rows of each class that no earlier addition stored. Their keys make the choice random."""
        names = self.class_names or []
        known = {name for addition in self.original.additions for name in addition.layout.replay}
        chosen = []
        for label in rows["y"][rows["own"]].unique().tolist():
            own = ((rows["y"] == label) & rows["own"]).nonzero()[:, 0]
            first = own[rows["keys"][own].argsort()[: self.replay]]
            chosen += [(label, int(rows["keys"][i]), rows["x"][i].clone()) for i in first if names[label] not in known]
        if isinstance(self.extension, Head):
            chosen = [row for share in gather(chosen) for row in share]
        chosen.sort(key=lambda row: row[:2])
        kept = [row for _, group in groupby(chosen, lambda row: row[0]) for row in islice(group, self.replay)]
        self.addition.layout.replay = [names[label] for label, _, _ in kept]
        self.addition.calibration.replay = torch.stack([x for _, _, x in kept]).to(self.device)

    def _solve_labels(self, batches: Iterator[Batch], data: Extracted, options: dict[str, Any]) -> None:
        if not isinstance(self.extension, Head) or self.dense:
            raise ExtendError("task='multilabel' is solved only for a Head on whole examples. Use solver='gradient'.")
        for batch in batches:
            features, _, old = data.frozen(batch)
            target = self._labels(self.io.get_target(batch.raw), old, batch.inputs)
            data.append(x=features[0], y=target[:, -len(self.new_classes) :], keys=data.keys(batch))
        rows = data.columns()
        self._check_labels_vary(rows["y"])
        self.extension.set_rows(*fit_logistic(rows["x"], rows["y"], folds=rows["keys"], **options).parameters())

    def _check_labels_vary(self, target: Tensor) -> None:
        target = torch.cat(gather(target.clone()))
        self.check_target(target)
        for name, column in zip(self.new_classes, target.T, strict=True):
            if not (column > 0.5).any() or not (column < 0.5).any():
                raise ExtendError(f"The label {name!r} needs examples both with and without it. Add the missing kind.")

    # Gradient steps.

    def study(self, batches: Iterator[Batch], sample: Sample) -> None:
        feed, tally, targets = self.feed, self._tally(), []
        for batch in batches:
            inputs, host, target = batch.inputs, batch.host, self.io.get_target(batch.raw)
            if self.task == "multiclass" and not self.dense:
                # Only the new classes' examples need the base here.
                labels = as_target(target, self.task, (inputs.size, len(tally.names)))
                self.check_target(labels)
                if rows := (labels >= self.num_old).nonzero()[:, 0].tolist():
                    tally.follow(labels[rows], feed.rows(inputs.rows(rows), host.rows(rows))[-1])
                tally.count(labels[labels != MISSING])
                continue
            old = feed.rows(inputs, host)[-1]
            self.check_target(labels := self._labels(target, old, inputs))
            if self.task == "multilabel":
                targets.append(class_rows(labels)[:, -len(self.new_classes) :].unique(dim=0).cpu())
            else:
                kept = labels.flatten() != MISSING
                tally.count(labels.flatten()[kept])
                tally.follow(labels.flatten()[kept], class_rows(old)[kept])
        for batch in self._scan_traffic():
            old = feed.rows(batch.inputs, batch.host)[-1]
            tally.label_traffic(class_rows(old)[self._predicted(old, batch.inputs).flatten() != MISSING])
        if self.task == "multilabel":
            self._check_labels_vary(torch.cat([torch.empty(0, len(self.new_classes)), *targets]))
        else:
            self._check(tally)
            labelled, traffic = tally.weights()
            self._weights = (
                labelled.to(self.device),
                (traffic * tally.traffic.sum() / tally.labelled.sum()).to(self.device),
            )
        self._traffic = _forever(self._traffic_loader()) if tally.traffic.any() else None
        if not self.fitted:  # below the top old score of every sampled row, yet near enough to be learnt
            self.addition.calibration.offset.fill_(sample.floor - 1 if self.task == "multiclass" else -2)
            for parameter in getattr(self.extension, "out", nn.Identity()).parameters():
                parameter.zero_()

    def objective(self, scores: Scores, target: Tensor, inputs: Inputs) -> Tensor:
        loss = task_loss(
            *self.judged(self._unshifted(scores), target, inputs), self.task, self._weights and self._weights[0]
        )
        if self._traffic is None or self._weights is None:
            return loss
        raw = self._on_before_batch_transfer(self.trainer.precision_plugin.convert_input(next(self._traffic)))
        inputs, host, _ = self.feed.read(self.trainer.strategy.batch_to_device(raw))
        scores = self.feed.training.live(inputs, self.feed.rows(inputs, host))
        assert scores.teacher is not None
        labels = self._predicted(scores.teacher, inputs)
        loss = loss + task_loss(self._joined(self._unshifted(scores)), labels, self.task, self._weights[1])
        return loss + self.distillation(scores, inputs)

    def _unshifted(self, scores: Scores) -> Scores:
        """Training must not learn to undo the budget."""
        return scores._replace(new=scores.new + self.addition.calibration.shift) if self.max_cannibalisation else scores

    def on_train_start(self) -> None:
        super().on_train_start()
        if self._traffic is not None:  # on a resume, from where the run left off
            done = self.trainer.fit_loop.total_batch_idx + 1 if self._resumed else 0
            self._traffic = islice(self._traffic, done % (length_hint(self._traffic_loader()) or 1), None)

    # The budget.

    def on_fit_start(self) -> None:
        if self.max_cannibalisation and not val_loaders(self.trainer):
            raise ExtendError("max_cannibalisation= is calibrated on held-out data. Give fit a validation loader.")
        if self.replay and not (
            self.solves and self.classifier and self.classifier.route == "direct" and not self.dense
        ):
            raise ExtendError("replay= stores the features of a solved fit on a plain classifier. Drop it here.")
        super().on_fit_start()
        self._hold_budget()

    def on_validation_epoch_start(self) -> None:
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking and not self.solved:
            self._hold_budget()

    def on_train_end(self) -> None:
        if not self.solved:
            self._hold_budget()
        super().on_train_end()

    def on_fit_end(self) -> None:
        if self.budget is not None:
            show(self.budget)

    @torch.no_grad()
    def _hold_budget(self) -> None:
        if not self.max_cannibalisation:
            return
        from ..analysis.budget import calibrate_budget

        shift, rows = self.addition.calibration.shift, []
        shift.zero_()
        with evaluating(self):
            for loader in val_loaders(self.trainer).values():
                for batch in self.feed.scan(loader, "Calibrating the budget"):
                    if self.io.has_target(batch.raw):
                        scores, labels = self.judged(self.evaluate(batch), self.io.get_target(batch.raw), batch.inputs)
                        kept = labels.flatten() != MISSING
                        rows.append((class_rows(scores)[kept].cpu(), labels.flatten()[kept].cpu()))
        scores, labels = map(torch.cat, zip(*(row for share in gather(rows) for row in share), strict=True))
        self.check_target(labels)
        earlier, self.budget = (
            self.budget,
            calibrate_budget(scores, labels, self.num_old, self.max_cannibalisation, self.class_names),
        )
        self.results = [result for result in self.results if result is not earlier] + [self.budget]
        shift.fill_(self.budget.shift)


def _forever(loader: Any) -> Iterator[Any]:
    while True:
        yield from loader
