"""Freezing exactly what some outputs depend on."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from ..batches import Inputs, ModelIO, tensors_in
from ..errors import ExtendError, OutputMovedError, listing
from ..graph.dependencies import Dependencies, trace
from ..graph.digest import digest
from ..graph.guard import Guard, named_tensors
from ..graph.modes import unwrapped
from ..graph.state import hold, release
from ..graph.taps import tapped
from ..logs import Fallbacks
from ..reporting.result import Result, Status, Table
from ..reporting.text import shorten
from .route import Route, find_route

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(repr=False)
class FreezeResult(Result):
    """What was frozen, by name.

    Attributes:
        frozen: The parameters and buffers that must not change, each with the reason.
        trainable: The parameters that still learn.
        never_ran: The parameters that no traced batch used.
        held: The modules that stay in eval mode.
        sizes: The number of values in each parameter.
        stopped: The frozen parameters that required a gradient before.
    """

    protect: list[str]
    frozen: dict[str, str]
    trainable: list[str]
    never_ran: list[str]
    held: list[str]
    sizes: dict[str, int]
    stopped: list[str]

    title = "Graph freeze"
    key = "freeze"

    def apply(self, model: nn.Module) -> None:
        for name in self.stopped:
            model.get_parameter(name).requires_grad_(False).grad = None
        for name in self.held:
            hold(model.get_submodule(name))

    def release(self, model: nn.Module) -> None:
        """Undoes the freeze: the parameters learn again, and the next ``train()`` reaches every module."""
        for name in self.stopped:
            model.get_parameter(name).requires_grad_(True)
        for name in self.held:
            release(model.get_submodule(name))

    def scalars(self) -> dict[str, float]:
        groups: dict[str, Iterable[str]] = {"freeze/frozen": self.frozen, "freeze/trainable": self.trainable}
        return {key: sum(self.sizes.get(name, 0) for name in names) for key, names in groups.items()}

    def status(self) -> Status:
        return "ok"

    def verdict(self) -> str:
        frozen, trainable = self.scalars().values()
        unseen = f" Never ran in the trace: {listing(self.never_ran, 4)}." if self.never_ran else ""
        return (
            f"To protect {listing(self.protect)}, {frozen:,} parameters are frozen and {len(self.held):,} modules "
            f"held in eval mode. {trainable:,} parameters still learn.{unseen}"
        )

    def table(self) -> Table:
        rows = [[name, "learns", "never ran" if name in self.never_ran else "independent"] for name in self.trainable]
        # Surprises first: parameters before buffers, and hidden routes before plain ones.
        plain = {f"feeds {layer!r}" for layer in self.protect}
        for name in sorted(self.frozen, key=lambda name: (name not in self.sizes, self.frozen[name] in plain)):
            rows.append([name, "frozen", self.frozen[name]])
        rest = [name for name in self.sizes if name not in self.frozen and name not in self.trainable]
        rows += [[name, "off", "independent, but requires no gradient"] for name in rest]
        return Table(["tensor", "state", "why", "parameters"], [[*row, self.sizes.get(row[0])] for row in rows])

    def draw(self, figure: "Figure") -> None:
        axes = figure.subplots()
        parts = list(dict.fromkeys(name.split(".")[0] for name in self.sizes))[:30]
        for shift, label, names in ((-0.2, "frozen", self.frozen), (0.2, "learns", self.trainable)):
            counts: Counter[str] = Counter()
            for name in names:
                counts[name.split(".")[0]] += self.sizes.get(name, 0)
            axes.barh([row + shift for row in range(len(parts))], [counts[part] for part in parts], 0.4, label=label)
        axes.set_yticks(range(len(parts)), [shorten(part) for part in parts])
        axes.set(xlabel="parameters", xscale="log", xlim=(1, None), ylim=(len(parts) - 0.5, -0.5))
        axes.legend(frameon=False)


def freeze_graph(
    model: nn.Module, protect: str | Sequence[str], loader: Any, *, batches: int = 4, io: ModelIO | None = None
) -> FreezeResult:
    """Freezes, in place, all that the outputs of the named submodules depend on, and holds it in eval mode.

    Args:
        protect: Submodules, as ``named_modules()`` names them.
        loader: Batches to trace, or one batch: a tensor, a tuple or a mapping.
        batches: How many to trace. A branch that none of them takes is not seen.
    """
    model, names = unwrapped(model), protected_names(protect)
    with isolate_rng():
        sample = [loader] if isinstance(loader, Tensor | Mapping | tuple) else list(islice(loader, batches))
    result = plan_freeze(route_to(model, names, sample, io), names, sample)
    result.apply(model)
    return result


def protected_names(protect: str | Sequence[str]) -> list[str]:
    names = list(protect) if isinstance(protect, list | tuple) else [protect]
    if not names or not all(isinstance(name, str) for name in names):
        raise ExtendError("protect= must be the name of a submodule, or a list of names, such as 'old_head'.")
    return list(dict.fromkeys(names))  # type: ignore[arg-type]


def route_to(
    module: nn.Module, protect: list[str], batches: list[Any], io: ModelIO | None, transferred: bool = False
) -> Route:
    if not batches:
        raise ExtendError("There is no batch to trace. Give a loader that is not empty, and batches= of one or more.")
    # Any route that reaches the layers shows what they depend on, so a step that fails is no error.
    route = find_route(module, batches[0], io, scores=False, layers=protect, transferred=transferred, strict=False)
    return route.with_layers(())


def dependencies(route: Route, protect: list[str], batches: list[Any]) -> Dependencies:
    with route.aside(parameters=True):
        return trace(route.network, protect, [route.inputs(batch) for batch in batches])


def plan_freeze(route: Route, protect: list[str], batches: list[Any]) -> FreezeResult:
    """What to freeze. The module is left as it is."""
    found = dependencies(route, protect, batches)
    parameters, modules = dict(route.network.named_parameters()), dict(route.network.named_modules())
    never_ran = [name for name in parameters if name not in found.used]
    # Inside a module that feeds a protected output, what did not run may run on other inputs: an expert, say.
    within = {name: _running(name, found.ran) for name in [*never_ran, *modules]}
    frozen = found.tensors | {
        name: f"never ran, but is part of {within[name]!r}" for name in never_ran if within[name] in found.modules
    }
    trainable = [name for name, p in parameters.items() if p.requires_grad and name not in frozen]
    if not trainable:
        reasons = "; ".join(f"{name!r} {frozen[name]}" for name in [name for name in parameters if name in frozen][-4:])
        raise ExtendError(
            f"Protecting {listing(protect)} leaves nothing to learn ({reasons}). "
            "Add a head or a branch that the protected outputs do not read, or protect less."
        )

    fixed = {id(parameters[name]) for name in frozen.keys() & parameters.keys()}
    held = {name for name in modules if within[name] in found.modules}
    for name, module in modules.items():
        if name and (own := set(map(id, module.parameters()))) and own <= fixed:
            held |= {name, *(inner for inner in modules if inner.startswith(name + ".") and inner not in found.ran)}
    held |= _writers(route, route.inputs(batches[0]), list(frozen), [name for name in modules if name not in held])
    sizes = {name: p.numel() for name, p in parameters.items()}
    stopped = [name for name, p in parameters.items() if p.requires_grad and name in frozen]
    return FreezeResult(protect, frozen, trainable, never_ran, [n for n in modules if n in held], sizes, stopped)


def guard_of(route: Route, result: FreezeResult, batch: Any) -> Guard:
    """Watches the frozen tensors, and the protected outputs on one batch."""
    inputs = route.inputs(batch)

    def outputs() -> dict[str, Tensor]:
        seen: dict[str, Tensor] = {}
        calls: Counter[str] = Counter()

        def listener(name: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            output = forward(*args, **kwargs)
            calls[name] += 1
            if calls[name] > 1:
                name += f" (call {calls[name]})"
            seen.update({f"{name}.{path}".rstrip("."): x.clone() for path, x in tensors_in(output).items()})
            return output

        with route.aside(), tapped(route.network, result.protect) as taps:
            taps.listen(route.network, inputs.map(Tensor.clone), listener)
        return seen

    def frozen() -> dict[str, Tensor]:
        return {name: x for name, x in named_tensors(route.network).items() if name in result.frozen}

    return Guard(route.network, frozen, outputs)


def _running(name: str, ran: set[str]) -> str:
    """The module of this name, or the nearest one around it, that ran."""
    while name and name not in ran:
        name = name.rpartition(".")[0]
    return name


def _writers(route: Route, inputs: Inputs, frozen: list[str], free: list[str]) -> set[str]:
    """Those of the free modules that change a frozen tensor when they are in train mode."""
    fallbacks = Fallbacks()

    def digests() -> dict[str, str]:
        return {name: digest([x]) for name, x in named_tensors(route.network).items() if name in frozen}

    def written(training: list[str]) -> list[str]:
        with route.aside(parameters=True):
            for name in training:
                route.network.get_submodule(name).training = True
            try:
                inputs.map(Tensor.clone).run(route.network)
            except Exception as error:  # In train mode a forward may want targets too. The guard still watches.
                what = "the search for modules that write to a frozen tensor in train mode"
                fallbacks.give_up(what, f"the model failed in that mode with {error!r}")
            after = digests()
        return [name for name in before if after.get(name) != before[name]]

    def search(names: list[str]) -> set[str]:
        if not written(names):
            return set()
        if len(names) < 2:
            if always := written([]):
                raise OutputMovedError(
                    f"The protected outputs depend on {listing(always)}, which the forward changes even in eval mode. "
                    "Write to it only if self.training, or switch that update off."
                )
            return set(names)
        return search(names[: len(names) // 2]) | search(names[len(names) // 2 :])

    before = digests()
    return search(free)
