"""Texts and their labels in CSV or TSV files."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..errors import ExtendError
from .files import Encoder, Example, FileData
from .preprocessing import find_attribute, load_processor
from .rows import Row


class TextTable(FileData):
    """Reads tables of texts, tokenizes them as the base does, and joins their labels to its classes by name."""

    def __init__(
        self,
        *args: Any,
        text_column: str = "text",
        tokenizer: str | None = None,
        max_length: int | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            text_column: The column of texts.
            tokenizer: A Transformers tokenizer's name or folder, if it is not with the base.
            max_length: Tokens kept of each text; by default as many as the base takes.
        """
        super().__init__(*args, **kwargs)
        self.content_column, self.tokenizer, self.max_length = text_column, tokenizer, max_length

    def encoder(self, model: nn.Module) -> Encoder:
        return partial(_tokenized, self.tokenizer_for(model))

    def tokenizer_for(self, model: nn.Module) -> Any:
        source = self.tokenizer or find_attribute(model, "name_or_path")
        if not source:
            raise ExtendError("The model does not record its tokenizer. Set tokenizer= to its name or folder.")
        tokenizer = load_processor(source)
        if getattr(tokenizer, "pad_token", None) is None:
            raise ExtendError(f"{source!r} has no tokenizer with a pad_token. Save one, and set tokenizer= to it.")
        positions = getattr(find_attribute(model, "config"), "max_position_embeddings", None)
        lengths = (self.max_length, positions, tokenizer.model_max_length, 2**20)
        tokenizer.model_max_length = min(length for length in lengths if length and length > 0)
        return tokenizer

    def ordered(self, examples: list[Example]) -> list[Example]:
        # Texts of like length share a batch, so little of a pass goes on padding.
        return sorted(examples, key=lambda example: len(example[0].content))


def _tokenized(tokenizer: Any, rows: Sequence[Row]) -> dict[str, Tensor]:
    texts = [row.content for row in rows]
    return dict(tokenizer(texts, padding=True, truncation=True, return_tensors="pt"))
