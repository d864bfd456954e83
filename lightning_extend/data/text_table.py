"""Texts and their labels in tables."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..errors import ExtendError
from ..logs import Fallbacks
from .files import Encoder, Example, FileData, column_names
from .preprocessing import find_attribute, load_processor, token_positions
from .rows import Row

MAX_TOKENS = 2**20


class TextTable(FileData):
    """Reads tables of texts, tokenizes them as the base does, and joins their labels to its classes by name."""

    holds_texts = True

    def __init__(
        self,
        *args: Any,
        text_column: list[str | int] | str | int = "text",
        tokenizer: str | None = None,
        max_length: int | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            text_column: The column of texts, or two columns for pairs of texts.
            tokenizer: A Transformers tokenizer's name or folder, if it is not with the base.
            max_length: Tokens kept of each text; by default as many as the base takes.
        """
        super().__init__(*args, **kwargs)
        if max_length is not None and max_length < 1:
            raise ExtendError(f"max_length={max_length} would keep no token. Give 1 or more, or leave it out.")
        self.content_columns = column_names(text_column)
        if len(self.content_columns) not in (1, 2):
            raise ExtendError(f"text_column={text_column} cannot be tokenized. Give one column, or two for pairs.")
        self.tokenizer = tokenizer
        self.max_length = max_length
        self._fallbacks = Fallbacks()

    def encoder(self, model: nn.Module) -> Encoder:
        return partial(_tokenized, self.tokenizer_for(model))

    def tokenizer_for(self, model: nn.Module) -> Any:
        source = self.tokenizer or find_attribute(model, "name_or_path")
        if not source:
            raise ExtendError("The model does not record its tokenizer. Set tokenizer= to its name or folder.")
        tokenizer = load_processor(source, for_text=True)
        if getattr(tokenizer, "pad_token", None) is None:
            raise ExtendError(f"{source!r} has no tokenizer with a pad_token. Save one, and set tokenizer= to it.")
        longest = _longest_text(model, tokenizer)
        if self.max_length is not None and self.max_length > longest:
            self._fallbacks.give_up(f"max_length={self.max_length}", f"the model takes at most {longest} tokens")
        tokenizer.model_max_length = min(self.max_length or longest, longest)
        return tokenizer

    def ordered(self, examples: list[Example]) -> list[Example]:
        # Texts of like length share a batch, so little of a pass goes on padding.
        return sorted(examples, key=lambda example: len(example[0].content) + len(example[0].pair or ""))


def _longest_text(model: nn.Module, tokenizer: Any) -> int:
    """In tokens. A model or tokenizer that has no limit records None, -1 or a huge number."""
    limits = (token_positions(model), tokenizer.model_max_length, MAX_TOKENS)
    return min(limit for limit in limits if limit is not None and limit > 0)


def _tokenized(tokenizer: Any, rows: Sequence[Row]) -> dict[str, Tensor]:
    texts = [row.content for row in rows]
    pairs = None if rows[0].pair is None else [row.pair for row in rows]
    return dict(tokenizer(texts, pairs, padding=True, truncation=True, return_tensors="pt"))
