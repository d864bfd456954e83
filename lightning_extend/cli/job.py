"""One YAML file describes a job, and every command reads that same file."""

import inspect
import re
from argparse import SUPPRESS
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from jsonargparse import DefaultHelpFormatter, Namespace
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn

from ..batches import one_loader
from ..data.files import FileData
from ..errors import ExtendError
from ..model import storage
from ..modules.base import ExtendModule
from ..modules.loading import load
from ..modules.saving import Saved
from ..torch_internals import tree_leaves
from .folder import EXTENSION, NATIVE, check_not_moved, check_not_taken, resolved, source_of
from .outputs import write_json
from .record import FIT_RECORD, Record, differences, purpose, saved_options, settings, stated

# Every command reads the same file, so a tool accepts these sections even if it has no use for them.
OTHER_COMMANDS_SECTIONS = ("trainer", "optimizer", "lr_scheduler", "grow", "seed_everything", "weights_only", "limits")


@dataclass
class Job:
    """The model, data, output folder and Trainer settings of a config.

    Attributes:
        model: The config's model section, as plain data.
        source: The config file that stands for the job.
    """

    module: LightningModule | None
    datamodule: LightningDataModule | None
    output: Path
    ckpt_path: str | None = None
    trainer: dict[str, Any] | None = None
    model: dict[str, Any] | None = None
    source: Path | None = None

    def device(self) -> torch.device:
        """The first of those that the config's Trainer would use."""
        given = self.trainer or {}
        options = {name: given[name] for name in ("accelerator", "devices") if given.get(name) is not None}
        try:
            return Trainer(**options, logger=False).strategy.root_device
        except (MisconfigurationException, ValueError) as error:
            raise ExtendError(f"{error} To run on another device, give --trainer.accelerator auto.") from error

    def untrained(self) -> ExtendModule:
        if not isinstance(self.module, ExtendModule):
            raise ExtendError("This needs a config whose model is AddClasses, AddOutput or AddLayer. Give --config.")
        return self.module

    @property
    def extension_path(self) -> Path:
        return Path(self.ckpt_path or self.output / EXTENSION)

    def checksum(self) -> str:
        """The name by which every output refers to the extension that ``trained`` opens."""
        path = self.extension_path
        return storage.checksum_of(*Saved.read(path)) if path.is_file() else storage.checksum_in(path)

    def folders(self) -> list[Path]:
        """The job's own, and that of the job which made the extension at ``ckpt_path``."""
        makers = [folder for folder in self.extension_path.resolve().parents if (folder / FIT_RECORD).is_file()]
        return list(dict.fromkeys([self.output.resolve(), *makers[:1]]))

    def trained(self) -> ExtendModule:
        """The config's base with the checkpoint, or else with the extension that fit saved."""
        module = self.untrained()
        path = self.extension_path
        if not path.exists():
            raise ExtendError(
                f"Nothing is saved at {str(path)!r}. Run fit with this config first, or give --ckpt_path."
            )
        trained = load(path, module.given_base.copy, io=module.io, block=getattr(module, "block", None))
        self._check_belongs(trained)
        return trained

    def _check_belongs(self, trained: ExtendModule) -> None:
        """Loading has checked the base. One that the user names by its path may have been trained in another way."""
        module = self.untrained()
        found = list(differences(purpose(trained), purpose(module)))
        if not found and self.ckpt_path is None:
            found = self._other_settings(trained)
        if found:
            raise ExtendError(
                f"{self.extension_path} was not fitted with this config: {'; '.join(found)}. Run fit with this config, "
                "or give the config that it was fitted with."
            )

    def _other_settings(self, trained: ExtendModule) -> list[str]:
        record = Record.read(self.output / FIT_RECORD)
        if record.extension != self.checksum():
            record = Record()
        saved = settings(record.config.get("model")) | saved_options(trained)
        wanted = settings(self.model) | saved_options(self.untrained())
        if record.source not in (None, self.source):
            return list(differences(saved, wanted))
        # What the job's own config leaves unset may have been given to fit alone, on the command line.
        if unset := [name for name in stated(saved) if name in wanted and wanted[name] is None]:
            print(f"The extension was fitted with {', '.join(unset)}, which this config does not set.")
        return list(differences(saved, stated(wanted)))

    def loader(self, split: str, module: nn.Module) -> Any:
        """A split's loader, with the preprocessing and class ids of that module."""
        data = self.datamodule
        if data is None:
            raise ExtendError("This needs data. Give a config with a data section.")
        if isinstance(data, FileData):
            data.attach(module)
        else:
            data.prepare_data()
            data.setup({"train": "fit", "val": "validate"}.get(split, split))
        return one_loader(getattr(data, f"{split}_dataloader")())

    def write_json(self, name: str, extension: str | None, content: dict[str, Any]) -> None:
        write_json(self.output / name, {"extension": extension} | content)
        print(f"Wrote {self.output / name}")


class ShortHelp(DefaultHelpFormatter):
    """Leaves out the list of every imported subclass, which for ``nn.Module`` runs to pages."""

    def _expand_help(self, action: Any) -> str:
        return re.sub(r", known subclasses: [^)]*", "", super()._expand_help(action))


def add_output_argument(parser: LightningArgumentParser) -> None:
    parser.add_argument("--output", type=str | None, help="The job's folder; by default runs/<name of the config>.")


def output_folder(config: Namespace, files: list[Any] | None) -> Path:
    """The job's folder: ``output``, or else one in runs/ that is named after the first of the config ``files``."""
    config_name = Path(str(files[0])).stem if files and files[0] else ""
    output = Path(config.output or Path("runs", config_name)).expanduser()
    check_not_moved(output, resolved(files))
    replaced = {(output / name).resolve() for name in (EXTENSION, NATIVE)}
    for value in tree_leaves(config.model.as_dict() if config.model else {}):
        if isinstance(value, str) and Path(value).resolve() in replaced:
            raise ExtendError(f"The base is built on {value!r}, which this job would replace. Set another output.")
    return output


def _sections(parser: LightningArgumentParser, config: Namespace) -> dict[str, Any]:
    """The model and the data as a saved config has them, with every default filled in."""
    given = Namespace(**{name: config[name] for name in ("model", "data") if config.get(name)})
    return yaml.safe_load(parser.dump(given, skip_unset=False, skip_validation=True))


def run_tool(tool: Callable[..., int | None], args: list[str]) -> int:
    """Calls a function with the command line's options, and with the config's job if it takes one."""
    parser = LightningArgumentParser(
        prog=f"lightning-extend {tool.__name__}",
        description=inspect.cleandoc(tool.__doc__ or "").partition("\n")[0],
        formatter_class=ShortHelp,
    )
    parser.add_argument("-c", "--config", action="config", help="A YAML file; later ones override earlier ones.")
    parser.add_function_arguments(tool, skip={"job"}, as_group=False, as_positional=False)
    takes = inspect.signature(tool).parameters
    if "job" in takes:
        _add_job_arguments(parser, ignored=[name for name in OTHER_COMMANDS_SECTIONS if name not in takes])
    config = parser.parse_args(args)
    built = _with_job(parser, config) if "job" in takes else parser.instantiate(config)
    return tool(**{name: built.get(name) for name in takes}) or 0


def _with_job(parser: LightningArgumentParser, config: Namespace) -> Namespace:
    output, files, sections = output_folder(config, config.config), resolved(config.config), _sections(parser, config)
    if config.output is None:
        check_not_taken(output, files, sections, is_chosen=False)
    built = parser.instantiate(config)
    built.job = Job(
        built.get("model"),
        built.get("data"),
        output,
        built.get("ckpt_path"),
        built.get("trainer"),
        model=sections.get("model"),
        source=source_of(output, files),
    )
    return built


def _add_job_arguments(parser: LightningArgumentParser, ignored: list[str]) -> None:
    parser.add_lightning_class_args(LightningModule, "model", subclass_mode=True, required=False)
    parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True, required=False)
    parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint or extension, in place of the job's own.")
    add_output_argument(parser)
    for name in ignored:
        parser.add_argument(f"--{name}", type=dict | int | bool | None, help=SUPPRESS)
