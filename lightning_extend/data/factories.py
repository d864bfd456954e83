"""Base models for YAML. Each factory reaches one library's models, so none can be made to call other code."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from ..errors import ExtendError, listing, nearest
from ..modules.loading import load


def timm_model(name: str, state_dict: str | None = None, num_classes: int | None = None) -> nn.Module:
    """A trained timm model.

    Args:
        name: A timm name such as resnet18.a1_in1k, a Hugging Face repository, or a folder that timm saved.
        state_dict: A file of your own weights for that architecture.
        num_classes: The number of classes in state_dict.
    """
    import timm

    _check_width(state_dict, num_classes)
    with _loading(name):
        model = timm.create_model(_timm_name(name), pretrained=state_dict is None, num_classes=num_classes)
    return _with_weights(model, state_dict)


def torchvision_model(
    name: str, weights: str = "DEFAULT", state_dict: str | None = None, num_classes: int | None = None
) -> nn.Module:
    """A trained torchvision model, which remembers its preprocessing and class names.

    Args:
        name: A torchvision name such as resnet18.
        weights: The published weights. With state_dict, only their preprocessing is used.
        state_dict: A file of your own weights for that architecture.
        num_classes: The number of classes in state_dict.
    """
    from torchvision import models

    _check_width(state_dict, num_classes)
    if name not in models.list_models():
        raise ExtendError(f"torchvision has no model {name!r}. Try {nearest(name, models.list_models())}.")
    published = models.get_model_weights(name).__members__
    if weights not in published:
        raise ExtendError(f"torchvision's {name} has no weights {weights!r}. Use one of {listing(published)}.")
    with _loading(name):
        if state_dict is None:
            model = models.get_model(name, weights=published[weights])
            model.class_names = list(published[weights].meta["categories"])
        else:
            model = models.get_model(name, **({} if num_classes is None else {"num_classes": num_classes}))
    model.pretrained_weights = published[weights]
    return _with_weights(model, state_dict)


def transformers_model(name: str) -> nn.Module:
    """A trained Transformers model, of the class that it was saved as. Code in its repository is never run.

    Args:
        name: A Hugging Face repository, or a folder that save_pretrained wrote.
    """
    import transformers

    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        saved_as = (config.architectures or ["no class"])[0]
        kind: Any = getattr(transformers, saved_as, None)
        if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
            raise ValueError(f"its config names {saved_as!r}, which is not a model of Transformers")
        model, found = kind.from_pretrained(name, config=config, output_loading_info=True)
    if found["missing_keys"]:
        raise ExtendError(
            f"{name!r} has no weights for {listing(sorted(found['missing_keys']))}, so they would be random. "
            "Give a model that was trained and saved whole."
        )
    return model


def extended_model(base: nn.Module, extensions: list[str]) -> nn.Module:
    """A base with saved extensions on it: the base of the next addition.

    Args:
        base: The model that the first extension was trained on.
        extensions: Saved extensions or checkpoints, oldest first.
    """
    for path in extensions:
        base = load(path, base).export()
    return base


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError, SafetensorError, UnpicklingError, EOFError) as error:
        raise ExtendError(f"Cannot load {name!r}. Check the name or path, and that it is whole.\n{error}") from None


def _timm_name(name: str) -> str:
    """With the prefix by which timm tells a folder or a repository from one of its own names."""
    if Path(name).is_dir():
        return f"local-dir:{name}"
    if "/" in name and ":" not in name:
        return f"hf-hub:{name}"
    return name


def _check_width(state_dict: str | None, num_classes: int | None) -> None:
    if num_classes is not None and state_dict is None:
        raise ExtendError("num_classes without state_dict would give an untrained classifier. Give both, or neither.")


def _with_weights(model: nn.Module, path: str | None) -> nn.Module:
    if path is not None:
        with _loading(path):
            state = load_file(path) if path.endswith(".safetensors") else torch.load(path, "cpu", weights_only=True)
            model.load_state_dict(state)
    return model.eval()
