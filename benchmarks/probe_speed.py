"""Probing every depth, against one inference pass and against a pass per layer with scikit-learn's RidgeCV.

python -m benchmarks.probe_speed [resnet vit bert] [--rows N]
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
from sklearn.linear_model import RidgeCV
from torch import Tensor, nn
from torch.utils.data import DataLoader

import lightning_extend as lx
from lightning_extend.graph.pooling import pool

Rows = list[dict[str, Tensor]]


# Weights and inputs are random: neither changes the work.
def image_model(name: str, size: int, rows: int) -> tuple[nn.Module, Rows]:
    import timm

    options = {"img_size": size} if name.startswith("vit") else {}
    return timm.create_model(name, **options), [{"x": x} for x in torch.randn(rows, 3, size, size)]


def bert(rows: int) -> tuple[nn.Module, Rows]:
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(hidden_size=256, num_hidden_layers=6, num_attention_heads=4, intermediate_size=1024)
    masks = (torch.arange(32) < torch.randint(16, 33, (rows, 1))).long()
    ids = torch.randint(1000, 30000, masks.shape)
    pairs = zip(ids * masks, masks, strict=True)
    return BertForSequenceClassification(config), [{"input_ids": i, "attention_mask": m} for i, m in pairs]


MODELS: dict[str, Callable[[int], tuple[nn.Module, Rows]]] = {
    "resnet": lambda rows: image_model("resnet18", 64, rows),
    "vit": lambda rows: image_model("vit_tiny_patch16_224", 80, rows),
    "bert": bert,
}


def infer(model: nn.Module, loader: Any) -> None:
    for batch in loader:
        model(**{key: value for key, value in batch.items() if key != "labels"})


def layer_by_layer(model: nn.Module, loader: Any, layers: list[str]) -> None:
    """The usual recipe: hook a layer, run the data, pool, and cross-validate a ridge."""
    targets = torch.cat([batch["labels"] for batch in loader]).numpy()
    for layer in layers:
        seen: list[Tensor] = []

        def hook(module: nn.Module, args: Any, output: Any, seen: list[Tensor] = seen) -> None:
            seen.append(pool(output[0] if isinstance(output, tuple) else output, None))

        with model.get_submodule(layer.removesuffix(":input")).register_forward_hook(hook):
            infer(model, loader)
        RidgeCV(torch.logspace(-4, 3, 8).numpy()).fit(torch.cat(seen).numpy(), targets)


def timed(function: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    start = time.process_time()
    result = function(*args)
    return time.process_time() - start, result


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--rows", type=int, default=512)
    options = parser.parse_args()
    for name in options.models:
        torch.manual_seed(0)
        model, rows = MODELS[name](options.rows)
        rows = [row | {"labels": torch.randn(())} for row in rows]
        loader = DataLoader(rows, 32)
        lx.probe_depths(model.eval(), DataLoader(rows[:64], 32), "regression")  # warms both up
        one, _ = timed(infer, model, loader)
        ours, result = timed(lx.probe_depths, model, loader, "regression")
        usual, _ = timed(layer_by_layer, model, loader, list(result.scores))
        print(
            f"{name}: {len(result.scores)} depths; one pass {one:.2f} s; probe {ours:.2f} s, {ours / one:.2f} passes; "
            f"layer by layer {usual:.1f} s, {usual / ours:.1f} times as long",
            flush=True,
        )


if __name__ == "__main__":
    main()
