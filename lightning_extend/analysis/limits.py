"""The limits of a release gate."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import ExtendError, listing, nearest
from .cannibalisation import CannibalisationResult
from .drift import DriftResult
from .outputs import DriftOfOutputs
from .traffic import TrafficTaken

Limit = float | Mapping[str, float] | None

# A name that starts with "max" is an upper limit, and one with "min" a lower limit.
_DRIFT = {"max_drift": "max", "max_mean_drift": "mean", "max_kl": "kl", "max_flip_rate": "flip_rate"}
_UNBOUNDED = ("max_drift", "max_mean_drift", "max_kl")  # All other limits are shares.
_OVERALL = {"max_cannibalisation": "rate", "max_negative_flip_rate": "negative_flip_rate"}
_PER_CLASS = (
    "max_class_cannibalisation",
    "max_recall_drop",
    "max_precision_drop",
    "min_recall",
    "min_precision",
    "min_new_recall",
    "min_new_precision",
)
_TRAFFIC = "max_traffic_taken"
SHARE_ROUNDING = 2e-7  # Shares are float32, in which 1 of 10 is a little over 0.1.
LIMITS = (*_DRIFT, *_OVERALL, _TRAFFIC, *_PER_CLASS)


class LimitError(ExtendError):
    """A comparison is past a limit, or could not test it."""


def validate_limits(limits: Mapping[str, Any]) -> None:
    """Refuses unknown names and impossible values. It needs no data, so it can run before a long pass."""
    for name, limit in limits.items():
        if name not in LIMITS:
            raise ExtendError(f"There is no limit {name!r}. The limits are {listing(LIMITS, len(LIMITS))}.")
        if isinstance(limit, Mapping) and limit and name in _PER_CLASS:
            for value in limit.values():
                _check_value(name, value)
        elif limit is not None:
            _check_value(name, limit)


def _check_value(name: str, value: Any) -> None:
    is_share = name not in _UNBOUNDED
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not 0 <= value <= (1 if is_share else math.inf):
        kind = "a fraction from 0 to 1 (0.01 is 1%)" if is_share else "a number of at least 0"
        raise ExtendError(f"{name} must be {kind}, not {value!r}.")


def breaches(
    drift: DriftResult, classes: CannibalisationResult | None, traffic: TrafficTaken | None, limits: Mapping[str, Limit]
) -> Iterator[str]:
    """A sentence for each limit that does not pass."""
    validate_limits(limits)
    for name, limit in limits.items():
        if limit is None:
            continue
        if name in _DRIFT:
            values = _drift_values(drift, _DRIFT[name])
        elif name == _TRAFFIC:
            if traffic is None:
                yield f"{name} is untested: there is no traffic. Give some inputs that belong to no new class."
                continue
            values = {"": traffic.rate}
        elif classes is None:
            yield f"{name} is untested: the data have no class labels."
            continue
        else:
            values = {"": getattr(classes, _OVERALL[name])} if name in _OVERALL else _class_values(classes, name)
        bounds = dict(limit) if isinstance(limit, Mapping) else dict.fromkeys(values, limit)
        if unknown := [label for label in bounds if str(label) not in values]:
            raise ExtendError(f"{name} covers no class {unknown[0]!r}. Try {nearest(str(unknown[0]), values)}.")
        yield from _judge(name, {str(label): bound for label, bound in bounds.items()}, values)


def _drift_values(drift: DriftResult, figure: str) -> dict[str, float]:
    """By output, if there are several and each has that figure."""
    if isinstance(drift, DriftOfOutputs) and figure in ("max", "mean"):
        return {name: figures[figure] for name, figures in drift.outputs.items()}
    return {"": getattr(drift, figure)}


def _class_values(classes: CannibalisationResult, name: str) -> dict[str, float]:
    if name == "max_class_cannibalisation":
        return classes.per_class["class_rate"]
    quantity = "recall" if "recall" in name else "precision"
    now, before = classes.per_class[quantity], classes.per_class[f"old_{quantity}"]
    if name.endswith("_drop"):
        return {label: before[label] - now[label] for label in classes.old}
    return {label: now[label] for label in (classes.new if "_new_" in name else classes.names)}


def _judge(name: str, bounds: Mapping[str, float], values: Mapping[str, float]) -> Iterator[str]:
    if not bounds:
        yield f"{name} is untested: the new model has no new class."
    if untested := [label for label in bounds if math.isnan(values[label])]:
        which = "the old classes" if untested == [""] else listing(untested, 5)
        yield f"{name} is untested: the data have no examples of {which}."
    sign = 1 if name.startswith("max") else -1
    excess = {label: sign * (values[label] - bound) for label, bound in bounds.items()}
    past = [label for label, bound in bounds.items() if excess[label] > _slack(name, bound)]
    if not past:
        return
    worst, *others = sorted(past, key=excess.__getitem__, reverse=True)
    sentence = f"{name} is {bounds[worst]:g}, but the value is {values[worst]:.4g}"
    if list(values) != [""]:
        sentence += f" for {worst!r}"
    if others:
        sentence += f". It also fails for {listing(others)}"
    yield sentence + "."


def _slack(name: str, bound: float) -> float:
    return SHARE_ROUNDING if bound and name not in _UNBOUNDED else 0.0
