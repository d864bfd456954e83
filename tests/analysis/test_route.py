"""The plain functions go through a LightningModule's own step too."""

import copy

import pytest
import torch
from torch.nn import functional as F

import lightning_extend as lx
from lightning_extend.analysis.probe import probe_base
from tests import steps, tiny
from tests.steps import TRAIN, VAL, Language, Normalising, Stepping, next_token_accuracy, sentences
from tests.users import Plain, counted
from tests.versions import needs_torchscript


def twins(kind, classes=4):
    """A module of that kind, and a plain network that computes the same from unprepared rows."""
    module = kind(classes)
    x, y = TRAIN
    tiny.trained(module.net, x[y < classes], y[y < classes], steps=20)
    return module, copy.deepcopy(module.net)


@pytest.mark.parametrize("kind", steps.KINDS)
def test_compare_reads_each_models_step(kind, caplog):
    old, new = kind(3), kind()
    found = lx.compare(old, new, new.loader(*VAL)).scalars()
    expected = counted(old.truth(*VAL)[0], *new.truth(*VAL))
    expected = {key: value for key, value in expected.items() if key not in ("drift/max", "drift/mean")}
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert not caplog.records


@pytest.mark.parametrize("kind", [Normalising, steps.NormalisingInAHook, steps.Embedding])
def test_every_function_gives_the_plain_networks_figures(kind):
    (old, old_net), (new, new_net) = twins(kind, 3), twins(kind)
    loader, plain = new.loader(*VAL), tiny.loader(*VAL)
    rows = new.batch(*TRAIN)[0]
    history = [new.batch(VAL[0], VAL[1] % 3)]

    def findings(old, new, loader, rows, history):
        compared = lx.compare(old, new, loader, traffic=rows)
        return [
            *(compared.traffic.rate, compared.drift.kl, compared.classes.rate),
            lx.carry_thresholds(old, new, loader, 0.6).thresholds,
            *lx.audit_labels(old, history, rows[TRAIN[1] == 3]).scores.tolist(),
            max(lx.probe_depths(new, loader).scores.values()),
            *list(lx.layer_similarity(old, new, loader).scores.values())[-1:],
            lx.refit_classifier(new, loader, loader, l2=0.01, apply=False).history[0].after,
        ]

    expected = findings(old_net, new_net, plain, TRAIN[0], [(VAL[0], VAL[1] % 3)])
    assert findings(old, new, loader, rows, history) == pytest.approx(expected, rel=1e-2, abs=2e-2)


def test_a_plain_old_model_and_unlabelled_rows_get_the_steps_preprocessing():
    module, network = twins(Normalising)
    rows = module.batch(*VAL)[0]
    for loader in (module.loader(*VAL), rows.split(2), [[rows]]):
        result = lx.compare(network, module, loader)
        assert (result.drift.max, result.drift.count) == (0, 99)
    assert result.classes is None


def test_a_module_that_was_a_base_is_compared_as_it_is_served():
    base, _ = twins(Normalising, 3)
    module = lx.AddClasses(base, ["d"])
    tiny.trainer(limit_val_batches=0).fit(module, tiny.loader(*TRAIN))
    for new in (module, module.export()):
        lx.compare(base, new, tiny.loader(*VAL)).check(max_drift=0)


def test_a_base_is_probed_through_its_forward():
    module, network = twins(Normalising)
    expected = lx.probe_depths(network, tiny.loader(*TRAIN)).scores
    found = probe_base(module, tiny.loader(*TRAIN), None, lx.ModelIO()).scores
    assert [found[f"net.{name}"] for name in expected] == list(expected.values())


def test_a_training_step_that_augments_is_not_followed(caplog):
    class Mixing(Stepping):
        validation_step = None

        def scores(self, x):
            return self(x + 0.8 * torch.randn_like(x))

    old, new = Mixing(3), Mixing()
    expected = counted(tiny.run(old, VAL[0]), tiny.run(new, VAL[0]), VAL[1])
    found = lx.compare(old, new, new.loader(*VAL)).scalars()
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-3)
    assert len(caplog.records) == 1 and "random numbers" in caplog.text


def test_a_step_that_optimises_is_never_run():
    class Manual(Stepping):
        validation_step = None

        def training_step(self, batch):
            raise AssertionError

    module = Manual()
    module.automatic_optimization = False
    lx.compare(module, module, module.loader(*VAL)).check(max_drift=0)


def test_a_bare_language_model_gives_its_own_label_shift():
    model = steps.llama().eval()
    was = next_token_accuracy(model)
    found = lx.refit_classifier(model, sentences(), sentences(), l2=1e-3).history[0]
    assert found.accepted and (found.before, found.after) == pytest.approx((was, next_token_accuracy(model)))
    assert found.loss_after == pytest.approx(model(steps.TOKENS, labels=steps.TOKENS).loss.item(), rel=1e-4)


def test_labels_that_are_the_inputs_are_refused_if_no_loss_lines_them_up():
    model = torch.nn.Sequential(torch.nn.Embedding(30, 32), torch.nn.Linear(32, 30))
    batches = [(steps.TOKENS, steps.TOKENS)]
    with pytest.raises(lx.ExtendError, match="causal language model"):
        lx.refit_classifier(model, batches, batches)
    io = lx.ModelIO(target=lambda batch: F.pad(batch[1][:, 1:], (0, 1), value=-100))
    assert lx.refit_classifier(model, batches, batches, l2=1e-3, io=io).history[0].after == 1


def test_a_prompt_without_labels_does_not_hide_the_shift():
    module, labels = Language("in the model"), steps.TOKENS.clone()
    labels[:, :3] = -100
    found = lx.refit_classifier(module, *[[{"input_ids": steps.TOKENS, "labels": labels}]] * 2, l2=1e-3).history[0]
    right = module.model(steps.TOKENS).logits[:, 2:-1].argmax(-1) == steps.TOKENS[:, 3:]
    assert found.accepted and found.after == pytest.approx(float(right.double().mean())) and found.after > 0.9


def test_an_old_module_whose_own_loss_has_no_place_for_a_new_label():
    old, new, (x, y) = Plain(tiny.bert(3)).eval(), Plain(tiny.bert(4)).eval(), tiny.texts(24, 4)
    found = lx.compare(old, new, tiny.loader(x, y, 8)).scalars()
    expected = counted(tiny.run(old.net, x).logits, tiny.run(new.net, x).logits, y)
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-3)


def test_a_mask_in_a_tuple_marks_the_padding():
    class Tagger(Stepping):
        def loss(self, batch):
            ids, mask, labels = batch
            return F.cross_entropy(self.net(ids, mask).logits.flatten(0, 1), labels.flatten())

    old, new, (x, _) = Tagger(), Tagger(), tiny.texts(16, 4)
    old.net, new.net = (tiny.bert(classes, "TokenClassification").eval() for classes in (3, 4))
    y, real = x["input_ids"] % 4, x["attention_mask"] == 1
    expected = counted(tiny.run(old.net, x).logits[real], tiny.run(new.net, x).logits[real], y[real])
    for models in ((old, new), (old.net, new.net)):
        found = lx.compare(*models, [(*x.values(), y)]).scalars()
        assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("form", [*(pytest.param(x, marks=needs_torchscript) for x in ("script", "trace")), "export"])
def test_a_model_as_it_is_shipped(form):
    old, new, (x, y) = steps.net(3), steps.net(), VAL
    shipped = {
        "script": lambda: torch.jit.script(new),
        "trace": lambda: torch.jit.trace(new, x),
        "export": lambda: torch.export.export(new, (x,)).module(),
    }[form]()
    expected = counted(tiny.run(old, x), tiny.run(new, x), y)
    found = lx.compare(old, shipped, [(x, y)]).scalars()
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-3)


def test_an_encoder_decoder_is_compared_on_its_decoders_tokens():
    import transformers

    sizes = {"vocab_size": 30, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    old, new = (transformers.T5ForConditionalGeneration(config).eval() for _ in range(2))
    mask = (torch.arange(8) < 5).expand(64, -1).long()
    batch = {"input_ids": steps.TOKENS, "attention_mask": mask, "labels": steps.TOKENS}
    drift = lx.compare(old, Plain(new), [batch]).drift
    moved = (tiny.run(new, batch).logits - tiny.run(old, batch).logits).abs().max().item()
    assert drift.count == 64 * 8 and drift.outputs["logits"]["max"] == pytest.approx(moved)
