"""The callbacks measure what a module's own step computes, and the figure is the same by every route."""

import copy

import lightning as L
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F

import lightning_extend as lx
from tests import steps, tiny
from tests.heads import changed, state
from tests.steps import TRAIN, VAL, Language, Normalising, Stepping, next_token_accuracy, sentences
from tests.users import Plain, counted, logged
from tests.versions import needs_torchscript

STYLES = ["in the model", "before the model", "after the model"]


def fit(module, callbacks, val=None, **options):
    trainer = tiny.trainer(callbacks=callbacks, **options)
    trainer.fit(module, module.loader(*TRAIN), module.loader(*VAL) if val is None else val)
    return trainer


def error(module):
    scores, labels = module.truth(*VAL)
    return float((scores.argmax(1) != labels).double().mean())


def figures(old, new):
    return counted(old.truth(*VAL)[0][:, :3], *new.truth(*VAL))


@pytest.mark.parametrize("own_loader", [False, True])
@pytest.mark.parametrize("kind", steps.KINDS)
def test_the_monitors_read_the_steps_scores_and_target(kind, own_loader, caplog):
    module = kind()
    before, was = copy.deepcopy(module), error(module)
    loaders = {"old": module.loader(*VAL), "new": module.loader(*VAL)}
    options = {"loader": loaders} if own_loader else {}
    forgetting = lx.Forgetting(**options)
    callbacks = [lx.LogitDrift(3, **options), lx.Cannibalisation(**options), forgetting]
    trainer = fit(module, callbacks, None if own_loader else loaders, max_epochs=2)
    expected = figures(before, module)
    assert expected["drift/max"] > 1e-3
    assert logged(trainer, expected) == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert [forgetting.result.history[0].old, forgetting.result.latest.new] == pytest.approx([was, error(module)])
    runs_again = kind in (steps.Joining, steps.Tempering, steps.CountingFromOne) and not own_loader
    assert len([record for record in caplog.records if record.name == "lightning_extend"]) == runs_again


@pytest.mark.parametrize("kind", [Normalising, steps.Embedding, steps.Keyed])
def test_a_plain_reference_gets_the_steps_inputs(kind):
    module, old = kind(), kind(3)
    trainer = fit(module, [lx.LogitDrift(reference=old.net), lx.Cannibalisation(3, old.net)])
    expected = figures(old, module)
    assert logged(trainer, expected) == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_a_reference_with_no_place_in_the_step_is_refused():
    with pytest.raises(lx.ExtendError, match="several layers.*as a Joining too"):
        fit(steps.Joining(), [lx.LogitDrift(reference=steps.net(3))])
    module, old = steps.Joining(), steps.Joining(3)
    expected = fit(module, [lx.LogitDrift(reference=old)]).callback_metrics["drift/max"]
    assert expected == pytest.approx(figures(old, module)["drift/max"], rel=1e-4)


@pytest.mark.parametrize("given", ["nothing", "module", "network"])
@pytest.mark.parametrize("own_loader", [False, True])
def test_a_random_step_gives_both_models_the_same_inputs(given, own_loader):
    class Noisy(Stepping):
        def scores(self, x):
            return self(x + torch.randn_like(x))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    module = Noisy()
    reference = {"nothing": None, "module": module, "network": module.net}[given]
    drift = lx.LogitDrift(reference=reference, loader=module.loader(*VAL) if own_loader else None)
    fit(module, [drift], max_epochs=2)
    assert (drift.result.max, drift.result.count) == (0, 99)


def test_a_step_with_side_effects_has_them_once():
    class Busy(Normalising):
        def __init__(self):
            super().__init__()
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=4)
            self.generator, self.found = torch.Generator().manual_seed(0), []

        def on_validation_start(self):
            self.sizes = []

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            scores = self.scores(batch[0] + torch.randn(batch[0].shape, generator=self.generator))
            self.log("accuracy", self.accuracy(scores, batch[1]))
            self.sizes.append(len(scores))

        def on_validation_epoch_end(self):
            self.found.append((self.sizes, int(self.accuracy.tp), float(self.trainer.callback_metrics["accuracy"])))

    def run(watched):
        torch.manual_seed(0)
        module = Busy()
        loaders = {"old": module.loader(*VAL), "new": module.loader(*VAL)}
        callbacks = [lx.LogitDrift(), lx.Forgetting(loader=loaders), lx.LayerConvergence(), lx.DepthProbe()]
        fit(module, [*callbacks, lx.ICKRefit(apply=False, l2=0.1)] if watched else [], max_epochs=2)
        return module.found

    assert run(True) == run(False)


def test_the_class_that_the_loss_ignores_is_left_out():
    class Void(Stepping):
        def loss(self, batch):
            return F.cross_entropy(self(batch[0]), batch[1], ignore_index=255)

    module, lost, (x, y) = Void(), lx.Cannibalisation(3), VAL
    fit(module, [lost], module.loader(x, y.where(torch.arange(99) >= 40, 255)))
    assert sum(lost.result.per_class["support"].values()) == 59
    assert lost.result.rate == pytest.approx(float((module(x[40:]).argmax(1)[y[40:] < 3] == 3).double().mean()))


def test_each_loader_reaches_its_own_head():
    class PerTask(Stepping):
        def __init__(self):
            super().__init__()
            self.other = steps.net()

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            F.cross_entropy([self.net, self.other][dataloader_idx](batch[0]), batch[1])

    module, forgetting = PerTask(), lx.Forgetting()
    fit(module, [forgetting], {"new": module.loader(*VAL), "old": module.loader(*VAL)})
    wrong = [float((head(VAL[0]).argmax(1) != VAL[1]).double().mean()) for head in (module.other, module.net)]
    assert wrong[0] != wrong[1] and forgetting.result.latest[1:] == pytest.approx(wrong)


def test_a_step_that_takes_another_branch_on_a_later_batch():
    class Branching(Stepping):
        def __init__(self):
            super().__init__()
            self.small = steps.net()

        def scores(self, x):
            return self.net(x) if len(x) == 32 else self.small(x)

    module, lost = Branching(), lx.Cannibalisation(3)
    fit(module, [lost])
    chosen = torch.cat([module.scores(x).argmax(1) for x in VAL[0].split(32)])
    assert lost.result.per_class["recall"]["0"] == pytest.approx(float((chosen[VAL[1] == 0] == 0).double().mean()))
    assert sum(lost.result.per_class["support"].values()) == 99


def test_what_cannot_be_followed_is_refused_by_name():
    class TwoLosses(Stepping):
        forward = L.LightningModule.forward

        def __init__(self):
            super().__init__()
            self.other = steps.net()

        def loss(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1]) + F.cross_entropy(self.other(batch[0]), batch[1])

    class NeedsItsLoop(Stepping):
        def on_validation_start(self):
            self.mean = 0

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self(batch[0] - self.mean)

    with pytest.raises(lx.ExtendError, match=r"heads 'net', 'other'.*ModelIO\(model="):
        fit(TwoLosses(), [lx.Cannibalisation(3)])
    module, lost = TwoLosses(), lx.Cannibalisation(3, io=lx.ModelIO(model="other"))
    fit(module, [lost])
    assert lost.result.rate == pytest.approx(float((module.other(VAL[0]).argmax(1)[VAL[1] < 3] == 3).double().mean()))
    loaders = dict.fromkeys(["old", "new"], module.loader(*VAL))
    with pytest.raises(lx.ExtendError, match=r"NeedsItsLoop.validation_step.*'mean'.*ModelIO\(inputs="):
        fit(NeedsItsLoop(), [lx.Forgetting(loader=loaders)])
    module, forgetting = NeedsItsLoop(), lx.Forgetting(lx.ModelIO(inputs=0), loaders)
    fit(module, [forgetting])
    assert forgetting.result.latest.old == pytest.approx(error(module))


@pytest.mark.parametrize("kind", [Normalising, steps.NormalisingInAHook])
def test_layers_are_read_on_the_steps_inputs(kind):
    found = []
    for build in (Stepping, kind):
        torch.manual_seed(0)
        callbacks = [lx.DepthProbe(), lx.LayerConvergence(), lx.ICKRefit(l2=0.01, apply=False)]
        fit(build(), callbacks)
        found.append({key: value for callback in callbacks for key, value in callback.result.scalars().items()})
    assert found[1] == pytest.approx(found[0], abs=2e-3)


@pytest.mark.parametrize("style", STYLES)
def test_a_language_model_is_scored_on_the_next_token(style, caplog):
    module = Language(style, lr=1e-3)
    forgetting = lx.Forgetting(loader={"old": sentences(), "new": sentences()})
    drift, before = lx.LogitDrift(), copy.deepcopy(module.model)
    tiny.trainer(callbacks=[forgetting, drift]).fit(module, sentences(), sentences())
    assert 0 < forgetting.result.latest.old == pytest.approx(1 - next_token_accuracy(module.model))
    moved = (module.model(steps.TOKENS).logits - before(steps.TOKENS).logits)[:, :-1].abs().mean().item()
    assert drift.result.mean == pytest.approx(moved, rel=1e-3)
    assert not [record for record in caplog.records if record.name == "lightning_extend"]


@pytest.mark.parametrize("style", STYLES)
def test_a_language_model_is_refitted_to_the_next_token(style):
    module, refit = Language(style, lr=0.0), lx.ICKRefit(l2=1e-3)
    was = next_token_accuracy(module.model)
    tiny.trainer(callbacks=[refit]).fit(module, sentences(), sentences())
    found = refit.result.history[-1]
    assert found.accepted and (found.before, found.after) == pytest.approx((was, next_token_accuracy(module.model)))
    assert found.after > 0.9 and found.loss_after == pytest.approx(module.trainer.callback_metrics["val_loss"].item())


@pytest.mark.parametrize("told", ["logged", "returned", "only called", "in training"])
def test_no_refit_is_kept_that_worsens_the_modules_own_loss(told):
    class Costly(Stepping):
        """A missed example of the last class costs far more than any other mistake."""

        def loss(self, batch):
            return F.cross_entropy(self(batch[0]), batch[1], torch.tensor([1e-3, 1e-3, 1e-3, 1]))

        def validation_step(self, batch, batch_idx):
            if told == "in training":
                return (self(batch[0]).argmax(1) == batch[1]).float().mean()
            loss = self.loss(batch)
            if told == "logged":
                self.log_dict({"val/loss": loss, "val/loss_of_nothing": -loss})
            return {"loss": loss} if told == "returned" else None

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    module, refit = Costly(), lx.ICKRefit(l2=0.01)
    module.net[2].bias.data[3] = 6
    before = state(module)
    loss = sum(len(batch[1]) * module.loss(batch).item() for batch in module.loader(*VAL)) / 99
    fit(module, [refit])
    found = refit.result.history[-1]
    assert found.gain > 0.2 and not found.accepted and not changed(before, module)
    assert found.loss_after > found.loss_before == pytest.approx(loss) and "own held-out loss" in repr(refit.result)
    assert not lx.refit_classifier(module, module.loader(*TRAIN), iter(module.loader(*VAL)), l2=0.01).accepted


def test_training_batches_may_have_an_index_that_validation_batches_lack():
    class Unpacking(Normalising):
        def training_step(self, batch):
            x, y, _ = batch
            return self.loss((x, y))

        def validation_step(self, batch, batch_idx):
            x, y = batch
            self.loss((x, y))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    module = Unpacking()
    train = [(*batch, torch.arange(32)) for batch in module.loader(*TRAIN)]
    callbacks = [lx.ICKRefit(l2=0.01), lx.DepthProbe(), lx.GraphFreeze("net.0")]
    tiny.trainer(callbacks=callbacks).fit(module, torch.utils.data.DataLoader(train, None), module.loader(*VAL))
    assert callbacks[0].result.history[-1].after == pytest.approx(1 - error(module)) and callbacks[0].result.accepted
    assert callbacks[1].result.learnable


@pytest.mark.parametrize("holder", ["callback", "module"])
def test_one_io_serves_every_callback(holder):
    class Hidden(Stepping):
        """Its loss is its own, so no function of torch shows the target."""

        def batch(self, x, y):
            return {"pixels": x, "intent": y}

        def loss(self, batch):
            return -self(batch["pixels"]).log_softmax(1).gather(1, batch["intent"][:, None]).mean()

        def truth(self, x, y):
            return self(x).detach(), y

    module, io = Hidden(), lx.ModelIO(target="intent")
    with pytest.raises(lx.ExtendError, match=r"ModelIO\(target="):
        fit(module, [lx.Cannibalisation(3)])
    if holder == "module":
        module.io = io
    before, probe = copy.deepcopy(module), lx.DepthProbe(io=io if holder == "callback" else None)
    refit = lx.ICKRefit(apply=False, l2=0.01)
    trainer = fit(module, [lx.Cannibalisation(3), lx.LogitDrift(), refit, probe])
    expected = figures(before, module)
    assert logged(trainer, expected) == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert refit.result.history[-1].before == pytest.approx(1 - error(module))


def test_listening_leaves_the_transformer_fast_path_on():
    class Keeping(Stepping):
        def validation_step(self, batch, batch_idx):
            self.kept = self(batch[0])
            F.cross_entropy(self.kept / 2, batch[1])

    kept = []
    for callbacks in ([], [lx.Cannibalisation(3)]):
        torch.manual_seed(0)
        module = Keeping()
        layer = nn.TransformerEncoderLayer(4, 2, 16, batch_first=True)
        module.net = nn.Sequential(nn.Unflatten(1, (2, 4)), layer, nn.Flatten(), nn.Linear(8, 4))
        fit(module, callbacks)
        kept.append(module.kept)
    assert torch.equal(*kept)


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_model_with_a_reference():
    old, new = steps.net(3), steps.net()
    trainer = tiny.trainer(callbacks=[lx.LogitDrift(reference=torch.jit.script(old))])
    found = trainer.validate(Plain(torch.jit.script(new)), tiny.loader(*VAL), verbose=False)[0]
    assert found["drift/max"] == pytest.approx((new(VAL[0])[:, :3] - old(VAL[0])).abs().max().item(), rel=1e-4)


def test_drift_covers_a_second_output_and_names_it():
    class Priced(Stepping):
        def __init__(self):
            super().__init__()
            self.net.requires_grad_(False)
            self.price = nn.Linear(8, 1)

        def forward(self, x):
            return {"logits": self.net(x), "price": self.price(x)}

        def loss(self, batch):
            output = self(batch[0])
            return F.cross_entropy(output["logits"], batch[1]) + F.l1_loss(output["price"], batch[0][:, :1])

    module, drift = Priced(), lx.LogitDrift()
    before = module.price(VAL[0])
    trainer = fit(module, [drift])
    moved = (module.price(VAL[0]) - before).abs().max().item()
    assert logged(trainer, ["drift/max", "drift/price/max", "drift/flip_rate"]) == pytest.approx(
        {"drift/max": moved, "drift/price/max": moved, "drift/flip_rate": 0}, rel=1e-4
    )
    assert drift.result.verdict().startswith("The output 'price' moved") and drift.result.status() == "warn"


def test_the_verdict_names_the_protected_layer_that_it_watched():
    drift, lost, module = lx.LogitDrift(), lx.Cannibalisation(3), Normalising()
    before = copy.deepcopy(module)
    fit(module, [lx.GraphFreeze("net.0"), drift, lost])
    assert drift.result.max == 0 and "'net.0'" in drift.result.verdict() and "old outputs" not in drift.result.verdict()
    assert lost.result.negative_flip_rate == pytest.approx(
        figures(before, module)["cannibalisation/negative_flip_rate"]
    )


def test_scores_that_a_bare_parameter_makes_are_found_or_refused():
    class Prototypes(Stepping):
        def __init__(self):
            super().__init__(16)
            self.centres = nn.Parameter(torch.randn(4, 16))

        def scores(self, x):
            return self(x) @ F.normalize(self.centres).T

    class Hinge(Prototypes):
        def loss(self, batch):
            return (1 - self.scores(batch[0]).gather(1, batch[1][:, None])).relu().mean()

    module, lost = Prototypes(), lx.Cannibalisation(3)
    fit(module, [lost])
    assert lost.result.rate == pytest.approx(figures(module, module)["cannibalisation/rate"])
    with pytest.raises(lx.ExtendError, match="Hinge.validation_step.*further weights"):
        fit(Hinge(), [lx.Cannibalisation(3)])


def test_a_step_that_picks_out_the_real_tokens(caplog):
    class Tagger(Stepping):
        def loss(self, batch):
            real = batch["attention_mask"] == 1
            scores = self.net(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
            return F.cross_entropy(scores[real], batch["labels"][real])

    module, (x, _) = Tagger(), tiny.texts(24, 4)
    module.net = tiny.bert(4, "TokenClassification")
    y, real = x["input_ids"] % 4, x["attention_mask"] == 1
    drift, refit, data = lx.LogitDrift(), lx.ICKRefit(l2=0.01), tiny.loader(x, y, 8)
    tiny.trainer(callbacks=[drift, refit]).fit(module, data, data)
    right = tiny.run(module.net.eval(), x).logits.argmax(-1)[real] == y[real]
    assert refit.result.accepted and refit.result.history[0].after == pytest.approx(float(right.double().mean()))
    assert drift.result.count == real.sum() and "Gave up" not in caplog.text


def test_a_checkpoint_that_names_the_old_weights_as_the_modules_one_child_does():
    module = Plain(steps.net())
    before = module.net(VAL[0])
    trainer = tiny.trainer(callbacks=[lx.LogitDrift()])
    trainer.fit(module, tiny.loader(*TRAIN), tiny.loader(*VAL))
    trainer.save_checkpoint("last.ckpt")
    checkpoint = torch.load("last.ckpt")
    saved = checkpoint["callbacks"]["LogitDrift"]
    saved["before"] = {name.removeprefix("net."): x for name, x in saved["before"].items()}
    torch.save(checkpoint, "last.ckpt")
    trainer = tiny.trainer(callbacks=[lx.LogitDrift()])
    (found,) = trainer.validate(Plain(steps.net()), tiny.loader(*VAL), "last.ckpt", verbose=False)
    assert found["drift/max"] == pytest.approx((module.net(VAL[0]) - before).abs().max().item(), rel=1e-4)
