"""The names of a model's classes."""

from typing import Any

from torch import nn


def class_names_of(model: nn.Module) -> list[str] | None:
    """From a ``class_names`` attribute, a Transformers config or a timm config. None if the model has none."""
    names: Any = getattr(model, "class_names", None)
    if names is None:
        names = getattr(getattr(model, "config", None), "id2label", None)
    config = getattr(model, "pretrained_cfg", None)
    if names is None and config is not None:
        names = config.get("label_names") or _imagenet_names(config)
        names = names if names and len(names) == model.num_classes else None
    if isinstance(names, dict):
        names = [names[key] for key in sorted(names, key=int)]
    return None if names is None else [str(name) for name in names]


def is_encoder(model: nn.Module) -> bool:
    """Whether Transformers or timm built the model with no head. Its config may name classes all the same."""
    return getattr(model, "base_model", None) is model or getattr(model, "num_classes", None) == 0


def _imagenet_names(config: dict[str, Any]) -> list[str] | None:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    subset = infer_imagenet_subset(config)
    return None if subset is None else ImageNetInfo(subset).label_descriptions()


def spellings(name: str, synonyms: bool = True) -> set[str]:
    """The forms in which people write a class's name. ImageNet's names list synonyms, separated by commas."""
    return {
        " ".join(part.replace("_", " ").casefold().split()) for part in (name, *(name.split(", ") if synonyms else ()))
    }
