"""Knowledge sharing: penalties that tie nodes to other nodes. They have no parameters and act only in training."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ..errors import ExtendError, check_choice
from ..graph.classifier import class_axis
from ..graph.pooling import pool
from ..graph.survey import Survey, canonical

Relation = Literal["equal", "at_least", "at_most"]


@dataclass(frozen=True)
class Link:
    """Adds ``strength`` times the mean squared amount by which nodes break a relation to other nodes.

    The link pulls ``layer``'s nodes, and not those it ties them to; two opposite links pull both.

    Args:
        layer: The layer that holds the nodes, or ``"<layer>:input"``. A node is a unit or a channel.
        to: A layer of the same network, at any depth. By default the same layer of the previous network.
        relation: How ``layer``'s nodes should stand to the others: "equal", "at_least" or "at_most".
        strength: The weight of the penalty beside the task's loss.
        nodes: The indices of the nodes to tie. By default all.
        to_nodes: The node that each is tied to. By default the one with the same index.
        where: "previous_right" for the examples on which the previous network makes no error, or a function from a
            batch to one weight or boolean per example.
    """

    layer: str
    to: str | None = None
    relation: Relation = "equal"
    strength: float = 1.0
    nodes: list[int] | None = None
    to_nodes: list[int] | None = None
    where: Literal["previous_right"] | Callable[[Any], Tensor] | None = None

    def __post_init__(self) -> None:
        check_choice("relation", self.relation, Relation)
        if not 0 <= self.strength < math.inf:
            raise ExtendError(f"strength={self.strength!r} must be a finite number, zero or more.")
        if not (self.where in (None, "previous_right") or callable(self.where)):
            raise ExtendError(f"where={self.where!r} is unknown. Give 'previous_right' or a function of the batch.")
        if self.to == self.layer and self.to_nodes is None:
            raise ExtendError(f"This link ties the nodes of {self.layer!r} to themselves. Give nodes= and to_nodes=.")

    def penalty(self, own: Tensor, other: Tensor, mask: Tensor | None = None, weight: Tensor | None = None) -> Tensor:
        """Of vectors (N, D), tokens (N, L, D) or maps (N, C, H, W). Where their positions differ, of their means."""
        own = _chosen(own, self.nodes, self.layer).float()
        partners = self.nodes if self.to_nodes is None else self.to_nodes
        other = _chosen(other.detach(), partners, self.to or self.layer).float()
        if own.shape != other.shape:
            own, other = pool(own, mask), pool(other, mask)
        if own.shape != other.shape:
            raise ExtendError(
                f"A link ties {own.shape[1]} nodes of {self.layer!r} to {other.shape[1]} of {self.to or self.layer!r}. "
                "Choose equally many, with nodes= and to_nodes=."
            )
        gap = own - other
        gap = {"equal": gap, "at_least": gap.clamp(max=0), "at_most": gap.clamp(min=0)}[self.relation]
        each = pool(gap.square(), mask).mean(1)
        if weight is not None and weight.shape != each.shape:
            raise ExtendError(
                f"where= gave the shape {tuple(weight.shape)} for {len(each)} examples. Return one value for each."
            )
        return self.strength * (each if weight is None else each * weight.to(each)).mean()


class Links:
    """Links, checked against the grown and the previous network.

    Attributes:
        taps: What to read from the grown network.
        previous_taps: What to read from the previous one.
    """

    def __init__(self, links: Sequence[Link], grown: Survey, previous: Survey) -> None:
        self.links = links
        self.taps = sorted({tap for link in links for tap in (link.layer, link.to) if tap is not None})
        self.previous_taps = sorted({link.layer for link in links if link.to is None})
        self.flipped = {tap: grown.require(tap).flipped for tap in self.taps}
        for tap in self.previous_taps:
            previous.require(tap)

    def penalties(
        self,
        found: Mapping[str, Tensor],
        previous: Mapping[str, Tensor],
        mask: Tensor | None,
        batch: Any,
        right: Tensor | None,
    ) -> list[Tensor]:
        """One for each link. ``right`` marks the examples on which the previous network makes no error."""
        penalties = []
        for link in self.links:
            own = canonical(found[link.layer], self.flipped[link.layer])
            other = previous[link.layer] if link.to is None else found[link.to]
            other = canonical(other, self.flipped[link.to or link.layer])
            weight = torch.as_tensor(link.where(batch)) if callable(link.where) else right if link.where else None
            penalties.append(link.penalty(own, other, mask, weight))
        return penalties


def _chosen(values: Tensor, nodes: Sequence[int] | None, layer: str) -> Tensor:
    if nodes is None:
        return values
    axis = class_axis(values)
    width = values.shape[axis]
    if not len(nodes) or not all(0 <= node < width for node in nodes):
        raise ExtendError(f"{layer!r} has {width} nodes. Link some of 0 to {width - 1}, not {list(nodes)}.")
    return values.index_select(axis, torch.tensor(list(nodes), device=values.device))
