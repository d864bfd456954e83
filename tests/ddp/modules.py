import lightning as L
import torch
from torch.nn import functional as F

import lightning_extend as lx
from lightning_extend.graph.digest import example_keys
from tests import tiny
from tests.ddp import gather


def two(**options):
    return tiny.trainer(strategy="ddp", devices=2, **options)


def noisy(n, seed=0):
    x, y = tiny.blobs(n, 4, seed=seed)
    return x + 1.5 * torch.randn(x.shape, generator=torch.Generator().manual_seed(seed + 9)), y


def alike(value):
    first, second = gather(value)
    return torch.equal(first, second)


def case_solved_classes_equal_one_process(folder):
    model, (x, y) = tiny.trained_mlp(), noisy(203)
    module = lx.AddClasses(model, ["d"], max_cannibalisation=0.05, replay=3)
    two().fit(module, tiny.loader(x, y), tiny.loader(*noisy(201, 1)))
    assert alike(tiny.run(module, x)) and alike(module.addition.calibration.replay)
    hidden, old = tiny.run(model[:-1], x), tiny.run(model, x)
    keys = example_keys(module.io.get_inputs(x, model))
    alone = lx.fit_softmax(hidden, y, fixed_logits=old, weight=1 / y.bincount(), folds=keys)
    assert torch.allclose(tiny.run(module, x)[:, 3:] + module.budget.shift, alone(hidden), atol=1e-2)


def case_a_rank_without_a_batch(folder):
    x, y = tiny.blobs(30, 4)
    for module in (
        lx.AddClasses(tiny.trained_mlp(), ["d"], extension=lx.Prototypes()),
        lx.AddClasses(tiny.trained_mlp(), ["d"]),
    ):
        two().fit(module, tiny.loader(x, y))
        assert alike(scores := tiny.run(module, x)) and (scores.argmax(1) == y).float().mean() > 0.9


def case_steps_equal_full_batch_descent(folder):
    model, (x, y) = tiny.trained_mlp(), tiny.blobs(64, 4)
    module = lx.AddOutput(model, 4, "multiclass", extension=lx.Head(), optimizer=lambda p: torch.optim.SGD(p, 0.1))
    two(max_epochs=5).fit(module, tiny.loader(x, y, 32))
    hidden = tiny.run(model[:-1], x)
    hidden = (hidden - hidden.mean(0)) / (hidden - hidden.mean(0)).square().mean().sqrt()
    weight, bias = torch.zeros(4, 16, requires_grad=True), torch.zeros(4, requires_grad=True)
    optimizer = torch.optim.SGD([weight, bias], 0.1)
    for _ in range(5):
        optimizer.zero_grad()
        F.cross_entropy(F.linear(hidden, weight, bias), y).backward()
        optimizer.step()
    assert torch.allclose(tiny.run(module, x).new, F.linear(hidden, weight, bias), atol=1e-4)


def case_each_rank_extracts_its_own_shard(folder):
    for cache in ("auto", "dataset"):
        model, seen = tiny.trained_mlp(), []
        model[0].register_forward_hook(lambda layer, args, output, seen=seen: seen.append(len(output)))
        module = lx.AddClasses(model, ["d"], solver="gradient", cache=cache)
        two(max_epochs=3).fit(module, tiny.loader(*tiny.blobs(1600, 4), 100, shuffle=True))
        assert sum(seen) < 800 + 250 and alike(tiny.run(module, tiny.blobs(9, 4)[0]))


def case_a_head_outside_the_loss_and_a_probed_tap(folder):
    x, y = tiny.images(96, 3)
    for options in ({"trainable": "all", "extension": lx.Head("layer1.0")}, {"extension": lx.LoRA()}, {}):
        module = lx.AddOutput(tiny.cnn(), 3, "multiclass", **options)
        two(max_epochs=2).fit(module, tiny.loader(x, y, 16))
        assert all(alike(parameter.detach()) for parameter in module.parameters())


def case_padded_validation_rows_count_once(folder):
    module, (x, y) = lx.AddClasses(tiny.trained_mlp(), ["d"]), noisy(7, 3)
    y[0] = 2  # the row that the sampler repeats is a miss
    trainer: L.Trainer = two()
    trainer.fit(module, tiny.loader(*noisy(100)), tiny.loader(x, y, 2))
    assert torch.isclose(trainer.callback_metrics["val/accuracy"], (tiny.run(module, x).argmax(1) == y).float().mean())


def case_one_rank_goes_on_alone_after_the_fit(folder):
    module, (x, y), trainer = lx.AddClasses(tiny.trained_mlp(), ["d"]), noisy(60), two()
    trainer.fit(module, tiny.loader(*noisy(100, 1)))
    if trainer.is_global_zero:
        accuracy = tiny.trainer(devices=1).test(module, tiny.loader(x, y), verbose=False)[0]["test/accuracy"]
        assert abs(accuracy - (tiny.run(module, x).argmax(1) == y).float().mean()) < 1e-6
        tiny.trainer(devices=1).fit(lx.AddClasses(tiny.trained_mlp(), ["d"]), tiny.loader(x, y), tiny.loader(x, y))
    assert gather(trainer.global_rank) == [0, 1]


def case_adapters_wide_enough_for_the_quick_products(folder):
    model, (x, y) = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4))), tiny.blobs(256, 3, 512)
    scores = []
    for cache in ("auto", False):
        torch.manual_seed(0)
        module = lx.AddOutput(model, 3, "multiclass", extension=lx.LoRA(["1", "2"]), cache=cache)
        two(max_epochs=2).fit(module, tiny.loader(x, y))
        scores.append(tiny.run(module, x).new)
    assert alike(scores[0]) and torch.allclose(*scores, atol=1e-2)
