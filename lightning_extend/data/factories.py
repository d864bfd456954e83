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

# The torchvision models that are built otherwise for their published weights, with the prefix of their extra heads.
AUXILIARY_HEADS = {"googlenet": "aux1.", "inception_v3": "AuxLogits."}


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
    return _with_weights(model, _read_weights(state_dict), state_dict)


def torchvision_model(
    name: str,
    weights: str = "DEFAULT",
    state_dict: str | None = None,
    num_classes: int | None = None,
    transform_input: bool | None = None,
) -> nn.Module:
    """A trained torchvision model, which remembers its preprocessing and class names.

    Args:
        name: A torchvision name such as resnet18.
        weights: The published weights. With state_dict, only their preprocessing is used.
        state_dict: A file of your own weights for that architecture.
        num_classes: The number of classes in state_dict.
        transform_input: For googlenet and inception_v3 with state_dict, which does not record it.
    """
    from torchvision import models

    _check_width(state_dict, num_classes)
    if name not in models.list_models():
        raise ExtendError(f"torchvision has no model {name!r}. Try {nearest(name, models.list_models())}.")
    published = models.get_model_weights(name).__members__
    if weights not in published:
        raise ExtendError(f"torchvision's {name} has no weights {weights!r}. Use one of {listing(published)}.")
    _check_transform_input(name, state_dict, transform_input)
    state = _read_weights(state_dict)
    options: dict[str, Any] = {} if num_classes is None else {"num_classes": num_classes}
    if state is not None and name in AUXILIARY_HEADS:
        has_heads = any(key.startswith(AUXILIARY_HEADS[name]) for key in state)
        options |= {"transform_input": transform_input, "aux_logits": has_heads, "init_weights": False}
    with _loading(name):
        if state is None:
            model = models.get_model(name, weights=published[weights])
            model.class_names = list(published[weights].meta["categories"])
        else:
            model = models.get_model(name, **options)
    model.pretrained_weights = published[weights]
    return _with_weights(model, state, state_dict)


def _check_transform_input(name: str, state_dict: str | None, transform_input: bool | None) -> None:
    is_needed = name in AUXILIARY_HEADS and state_dict is not None
    if is_needed and transform_input is None:
        raise ExtendError(
            f"{name} may rescale its inputs, and a state dict does not record whether it does. Set transform_input: "
            "true if your model started from torchvision's published weights, and false if it started from none."
        )
    if transform_input is not None and not is_needed:
        raise ExtendError(f"transform_input is only for {listing(AUXILIARY_HEADS)} with a state_dict. Leave it out.")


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
    if model.main_input_name == "pixel_values" and model.dtype != torch.float32:
        model.register_forward_pre_hook(_cast_pixels, with_kwargs=True)
    return model


def _cast_pixels(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """As ``pipeline()`` does. Transformers 5 keeps a checkpoint's dtype, and an image processor gives float32."""
    if args:
        return (args[0].to(model.dtype), *args[1:]), kwargs
    return args, kwargs | {"pixel_values": kwargs["pixel_values"].to(model.dtype)}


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


def _read_weights(path: str | None) -> dict[str, Any] | None:
    if path is None:
        return None
    with _loading(path):
        return load_file(path) if path.endswith(".safetensors") else torch.load(path, "cpu", weights_only=True)


def _with_weights(model: nn.Module, state: dict[str, Any] | None, path: str | None) -> nn.Module:
    if state is not None:
        with _loading(str(path)):
            model.load_state_dict(state)
    return model.eval()
