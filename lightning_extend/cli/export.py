"""Models to ship, which load without this package."""

import json
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from torch import Tensor, nn

from ..batches import Inputs, ModelIO, tensors_in
from ..data.preprocessing import load_processor
from ..data.text_table import TextTable
from ..errors import ExtendError
from ..model.names import class_names_of
from ..model.storage import write_archive
from ..modules.add_classes import AddClasses
from ..modules.add_output import AddOutput
from ..modules.base import ExtendModule
from ..reporting.text import printable
from ..torch_internals import forget_example_inputs
from .folder import NATIVE
from .gate import failures_of
from .job import Job
from .outputs import replacing_folder

Runner = Callable[[Inputs], list[Tensor]]
TORCH_FOR_ANY_GRAPH = "2.9"  # An older one exports simple models, but fails on some extensions.
# A loader would read these with the new files, if an earlier export had left them.
STALE = ("model.safetensors", "model.safetensors.index.json", "added_tokens.json", "special_tokens_map.json")


def export(job: Job, format: Literal["native", "program", "onnx"] = "native", ignore_gate: bool = False) -> int:
    """Writes the trained model to a subfolder of the job's folder, or exits with 1 if it failed its last gate.

    Args:
        format: native is the base library's own model, with a wider classifier. program is a torch.export program.
            program and onnx take any extension, and are traced and then checked on the validation data.
        ignore_gate: Exports an extension that failed the limits of compare. The manifest then lists the failures.
    """
    module, extension = job.trained().cpu(), job.checksum()
    failures = [failure for folder in job.folders() for failure in failures_of(folder, extension)]
    if failures and not ignore_gate:
        for failure in failures:
            print(f"FAILED: {printable(failure)}", file=sys.stderr)
        advice = "Fit again, pass compare with other limits, or give --ignore_gate true."
        print(f"error: This extension failed its last gate, so it was not exported. {advice}", file=sys.stderr)
        return 1
    folder = job.output / format
    if folder.exists() and not (folder / "labels.json").is_file() and any(folder.iterdir()):
        raise ExtendError(f"{str(folder)!r} exists and is not an earlier export. Move it, or set another output.")
    facts = {"extension": extension, "format": format, "gate_failures": failures}
    with replacing_folder(folder, facts, STALE) as fresh:
        write_export(job, module, format, fresh)
    print(f"Wrote {folder}")
    return 0


def write_export(job: Job, module: ExtendModule, format: str, folder: Path) -> None:
    """Fills an empty folder with the model, its preprocessing and its labels."""
    if format != NATIVE:
        model = module.export()
        examples = _examples(job, module)
        with _advising_a_newer_torch():
            _save_graph(model, module.io, examples, folder, onnx=format == "onnx")
    elif isinstance(module, AddClasses):
        model = module.export(native=True)
        _save_native(model, folder)
    else:
        raise ExtendError("The base's own class has room only for added classes. Use --format program or onnx.")
    _save_preprocessing(job, module.network, folder)
    _save_labels(model, module, folder)


def _save_native(model: Any, folder: Path) -> None:
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(folder)
    elif hasattr(model, "pretrained_cfg"):
        from timm.models._hub import save_for_hf

        save_for_hf(model, str(folder), {"label_names": class_names_of(model)}, safe_serialization=True)
    else:
        safetensors.torch.save_model(model, str(folder / "model.safetensors"))


def _save_labels(model: nn.Module, module: ExtendModule, folder: Path) -> None:
    labels = {}
    if classes := class_names_of(model):
        labels["classes"] = classes
    if isinstance(module, AddOutput) and module.output_names:
        labels["outputs"] = module.output_names
    (folder / "labels.json").write_text(json.dumps(labels, indent=2) + "\n")


def _save_preprocessing(job: Job, base: nn.Module, folder: Path) -> None:
    if isinstance(job.datamodule, TextTable):
        job.datamodule.tokenizer_for(base).save_pretrained(folder)
    elif getattr(job.datamodule, "transform", None):
        print("The config sets its own image preprocessing, which an export cannot hold. Apply the same when serving.")
    elif source := getattr(base, "name_or_path", None):
        load_processor(source).save_pretrained(folder)


def _examples(job: Job, module: ExtendModule) -> list[Inputs]:
    """A batch to trace, then others to check on: a single example, and the next batches."""
    batches = [module.io.get_inputs(batch, module.network) for batch in islice(job.loader("val", module), 3)]
    if not batches:
        raise ExtendError("Tracing needs an example. Give the config validation data.")
    # Tracing takes a size of 1 for a constant.
    return [batches[0].rows([0, -1]), batches[-1].rows([-1]), *batches]


class _Scores(nn.Module):
    """Gives plain tensors: the logits, or a dict of them and each added output."""

    def __init__(self, model: nn.Module, io: ModelIO) -> None:
        super().__init__()
        self.model, self.io = model, io

    # torch 2.13 cannot match dynamic shapes to arguments that have no name.
    def forward(
        self,
        *args: Tensor,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        **kwargs: Tensor,
    ) -> Tensor | dict[str, Tensor]:
        optional = {
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "token_type_ids": token_type_ids,
            "pixel_values": pixel_values,
        }
        named = {name: x for name, x in optional.items() if x is not None}
        output = self.model(*args, **named, **kwargs)
        if not (isinstance(output, dict) and "old" in output):
            return self.io.get_scores(output)
        return {"logits": self.io.get_scores(output)} | {name: x for name, x in output.items() if name != "old"}


@torch.no_grad()
def _save_graph(model: nn.Module, io: ModelIO, examples: list[Inputs], folder: Path, onnx: bool) -> None:
    first = examples[0]
    scores = _Scores(model, io).eval()
    names = [f"input{i or ''}" for i in range(len(first.args))] + list(first.kwargs)
    outputs = [name or "logits" for name in tensors_in(first.run(scores))]
    shapes = torch.export.ShapesCollection()
    for x in first.tensors:
        free_axes = [0] if x.is_floating_point() else range(x.ndim)  # The batch may vary, and so may a text's length.
        shapes[x] = dict.fromkeys(free_axes, torch.export.Dim.AUTO)
    with _quiet():
        program = torch.export.export(scores, first.args, first.kwargs, dynamic_shapes=shapes, strict=False)
        forget_example_inputs(program)  # They are the user's data.
        run = _as_onnx(program, folder, names, outputs) if onnx else _as_program(program, folder)
    change = 0.0
    for example in examples:
        for found, expected in zip(run(example), tensors_in(example.run(scores)).values(), strict=True):
            if not torch.allclose(found, expected, rtol=1e-2, atol=1e-2):
                raise ExtendError("The traced model gives other scores than the model does. Use --format native.")
            change = max(change, float((found - expected).abs().max()))
    print(f"Inputs: {', '.join(names)}. Outputs: {', '.join(outputs)}.")
    print(f"Loaded again and run on {len(examples)} batches, its scores differ by at most {change:.2g}.")


def _as_program(program: Any, folder: Path) -> Runner:
    write_archive(torch.export.save, program, folder / "model.pt2")
    loaded = torch.export.load(folder / "model.pt2").module()
    return lambda example: list(tensors_in(example.run(loaded)).values())


def _as_onnx(program: Any, folder: Path, inputs: list[str], outputs: list[str]) -> Runner:
    import onnxruntime

    path = folder / "model.onnx"
    torch.onnx.export(program, f=path, input_names=inputs, output_names=outputs, verbose=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(example: Inputs) -> list[Tensor]:
        given = dict(zip(inputs, example.tensors, strict=True))
        feed = {each.name: given[each.name].numpy() for each in session.get_inputs()}
        return [torch.from_numpy(array) for array in session.run(None, feed)]

    return run


@contextmanager
def _advising_a_newer_torch() -> Iterator[None]:
    """The exporters and ONNX Runtime raise errors of many kinds, and none says that an upgrade would help."""
    try:
        yield
    except (ModuleNotFoundError, OSError):
        raise
    except Exception as error:
        if torch.__version__ >= TORCH_FOR_ANY_GRAPH:
            raise
        reason = str(error).strip().partition("\n")[0]
        raise ExtendError(
            f"torch {torch.__version__} could not export this model as a graph. Export it with torch "
            f"{TORCH_FOR_ANY_GRAPH} or later; the saved extension needs no new fit.\n{type(error).__name__}: {reason}"
        ) from error


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn of their own internals. What they wrote is checked by running it."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
