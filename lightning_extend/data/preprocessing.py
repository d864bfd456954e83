"""A base's own preprocessing, found from what its library records on it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from ..errors import ExtendError

Transform = Callable[[Image.Image], Tensor]


def find_attribute(model: nn.Module, name: str) -> Any:
    """The attribute of the outermost module that has it, as a base may sit inside wrappers and earlier additions."""
    for module in model.modules():
        value = getattr(module, name, None)
        if isinstance(value, Tensor) or value:
            return value
    return None


def token_positions(model: nn.Module) -> int | None:
    """How many tokens the model has a position for. RoBERTa and its kin count from after the padding token's id."""
    positions = getattr(find_attribute(model, "config"), "max_position_embeddings", None)
    table = find_attribute(model, "position_embeddings")
    if positions is not None and isinstance(table, nn.Embedding) and table.padding_idx is not None:
        return positions - table.padding_idx - 1
    return positions


def load_processor(source: str, for_text: bool = False) -> Any:
    """The tokenizer or image processor of a Transformers model."""
    from transformers import AutoProcessor, AutoTokenizer

    # In Transformers 4, AutoProcessor cannot open a folder that holds a tokenizer alone.
    kind = AutoTokenizer if for_text else AutoProcessor
    try:
        processor = kind.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ExtendError(f"Cannot load a tokenizer or image processor from {source!r}: {error}") from None
    # Without its files, Transformers builds a tokenizer that reads every word as unknown.
    if hasattr(processor, "all_special_ids") and len(processor) <= len(processor.all_special_ids):
        raise ExtendError(f"{source!r} holds no vocabulary. Save the tokenizer there, or set tokenizer= to its place.")
    return processor


def own_transform(model: nn.Module) -> Transform:
    if weights := find_attribute(model, "pretrained_weights"):
        return weights.transforms()
    if source := find_attribute(model, "name_or_path"):
        return partial(_processed, load_processor(source))
    if config := find_attribute(model, "pretrained_cfg"):
        import timm.data

        options = timm.data.resolve_data_config(pretrained_cfg=config)
        transform = timm.data.create_transform(**options)
        return partial(_grey, transform) if options["input_size"][0] == 1 else transform
    raise ExtendError(
        "The model does not record how its images are prepared. Set image_size=, mean= and std=, or transform=; "
        "or load it with lightning_extend.data.timm_model, torchvision_model or transformers_model."
    )


def plain_transform(image: Image.Image, size: int, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """The central square, resized and normalised. One mean makes it grey."""
    image = ImageOps.fit(image.convert("L" if len(mean) == 1 else "RGB"), (size, size), Image.Resampling.BILINEAR)
    pixels = torch.from_numpy(np.atleast_3d(np.array(image))) / 255
    return ((pixels - torch.tensor(mean)) / torch.tensor(std)).permute(2, 0, 1)


def _processed(processor: Any, image: Image.Image) -> Tensor:
    return processor(images=image, return_tensors="pt")["pixel_values"][0]


def _grey(transform: Transform, image: Image.Image) -> Tensor:
    return transform(image.convert("L"))
