"""fit, validate, test and predict: Lightning's own command line, for our modules and anybody's."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from jsonargparse import Namespace
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import (
    ArgsType,
    LightningArgumentParser,
    LightningCLI,
    LRSchedulerCallable,
    OptimizerCallable,
)
from lightning.pytorch.loggers import CSVLogger

from ..data.files import FileData
from ..errors import ExtendError
from ..model.storage import checksum_in, reading, replacing_file, writing
from ..modules.base import ExtendModule
from ..modules.grow import MAX_EPOCHS, grow
from ..runtime.internals import callbacks_of
from .folder import EXTENSION, check_not_taken, outdated, resolved, source_of
from .job import Job, ShortHelp, add_output_argument, output_folder
from .outputs import keep_a_copy
from .predictions import PredictionWriter
from .record import Record
from .signals import stop_if_terminated


@dataclass
class Grow:
    """The options of ``lx.grow``.

    Args:
        steps: The most layers to add.
        patience: A step's training stops after this many validations without a lower loss.
    """

    steps: int = 3
    patience: int = 3


class ExtendCLI(LightningCLI):
    """A LightningCLI that keeps a job's files in one folder: the extension, predictions, logs and config."""

    def __init__(self, args: list[str]) -> None:
        self.args = args
        with _command_line(args):
            super().__init__(
                save_config_callback=None,  # It would write when a run starts, and a record is of a run that ended.
                seed_everything_default=0,
                auto_configure_optimizers=False,
                parser_kwargs={"prog": "lightning-extend"},
            )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        known = super().subcommands()
        # Each one's parser is slow to build.
        return {name: known[name] for name in self.args[:1] if name in known} or known

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        usage = None if "prog" in kwargs else "%(prog)s --config JOB.yaml [options]"  # in place of every Trainer flag
        return super().init_parser(**kwargs, usage=usage, formatter_class=ShortHelp)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        self._command_parser = parser  # Any command's can build a Trainer.
        add_output_argument(parser)
        parser.add_argument("--grow", type=Grow | None, help="Makes fit add an AddLayer's layers one step at a time.")
        parser.add_argument("--limits", type=dict | None, help="For compare, which reads the same file.")
        parser.add_argument("--optimizer", type=OptimizerCallable | None, help="For a module of your own.")
        parser.add_argument("--lr_scheduler", type=LRSchedulerCallable | None, help="For a module of your own.")

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        super().parse_arguments(parser, args)
        # Next, Lightning would build the classes that a checkpoint names, in place of the config's.
        # So the checkpoint is hidden from it until ``before_instantiate_classes``.
        config = self.config[self.config.subcommand]
        self._checkpoint = config.ckpt_path
        config.ckpt_path = None

    def before_instantiate_classes(self) -> None:
        config = self.config[self.subcommand]
        config.ckpt_path = self._checkpoint
        config.weights_only = config.weights_only is not False  # Lightning would unpickle anything from a URL.
        checkpoint = Path(config.ckpt_path or "")
        if config.weights_only and checkpoint.is_file():
            with reading(checkpoint):  # A damaged file then gets our message, before any work.
                torch.load(checkpoint, map_location="meta", weights_only=True)
        given = config.config or self.config.config
        self.output = output_folder(config, given)
        is_chosen = config.output is not None
        self.output.mkdir(parents=True, exist_ok=True)  # now, so that a folder that cannot be written costs no run
        config.output = str(self.output)
        files = resolved(given)
        self.record = Record(self._dumped(config), source=source_of(self.output, files))
        if self.subcommand == "fit" or not is_chosen:
            check_not_taken(self.output, files, self.record.config, is_chosen)

    def _dumped(self, config: Namespace) -> str:
        config = config.clone()
        config.ckpt_path = None  # a later command would take the checkpoint that fit resumed from for its result
        return self._parser(self.subcommand).dump(config, skip_unset=False)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        config = self.config[self.subcommand].trainer
        kwargs["default_root_dir"] = config.default_root_dir or self.output
        if config.logger in (None, True) and not config.barebones:
            kwargs["logger"] = CSVLogger(kwargs["default_root_dir"])
        return super().instantiate_trainer(**kwargs)

    def after_instantiate_classes(self) -> None:
        config = self.config_init[self.subcommand]
        ours = isinstance(self.model, ExtendModule)
        if ours and (config.optimizer or config.lr_scheduler):
            raise ExtendError(
                "A top-level optimizer or lr_scheduler would not train the extension. "
                "Move it under model.init_args, with solver: gradient."
            )
        if config.lr_scheduler and not config.optimizer:
            raise ExtendError("A top-level lr_scheduler needs a top-level optimizer. Add one.")
        if config.optimizer:
            self.model.configure_optimizers = MethodType(self._optimizers, self.model)
        if ours and self.subcommand != "fit":
            self._open_extension(config)
        if self.subcommand != "fit":  # Only fit writes checkpoints.
            warnings.filterwarnings("ignore", "The dirpath has changed")
        if isinstance(self.datamodule, FileData) and not self.datamodule.num_workers:
            warnings.filterwarnings("ignore", ".*does not have many workers")

    def _open_extension(self, config: Namespace) -> None:
        model, source = self.record.config["model"], self.record.source
        job = Job(self.model, self.datamodule, self.output, config.ckpt_path, model=model, source=source)
        if config.ckpt_path in ("last", "best") and not job.extension_path.exists():
            raise ExtendError(
                f"Only the Trainer of the fit knows which checkpoint is {config.ckpt_path!r}. Give the file's path, or "
                "leave --ckpt_path out to use the saved extension."
            )
        is_checkpoint = config.ckpt_path is not None and not job.extension_path.is_dir()
        if not is_checkpoint or (config.weights_only and job.extension_path.is_file()):
            self.model, self.record.extension = job.trained(), job.checksum()
        if not is_checkpoint:  # The Trainer loads a checkpoint too, for its callbacks' states.
            config.ckpt_path = None

    def _run_subcommand(self, subcommand: str) -> None:
        with writing(self.output):
            super()._run_subcommand(subcommand)
        stop_if_terminated()
        if self.trainer.is_global_zero and not self.config[subcommand].trainer.fast_dev_run:
            self._keep_results(subcommand)

    def _keep_results(self, subcommand: str) -> None:
        """Saves the full config, under a name that is not the user's own file, and what a fit has trained."""
        saves = subcommand == "fit" and isinstance(self.model, ExtendModule)
        folder = self.output / EXTENSION
        path = self.output / f"{subcommand}.config.yaml"
        if path.is_file() and not Record.read(path).text:
            keep_a_copy(path)
        with replacing_file(path) as draft:
            self.record.write(draft)  # A disk with no room for the record then leaves the extension alone too.
            if not saves:
                return
            self.model.save(folder)
            self.record.extension = checksum = checksum_in(folder)
            self.record.write(draft)
        print(f"Saved the extension to {folder}, with the checksum {checksum}.")
        if names := outdated(self.output, checksum):
            print(f"These came from another extension, until you make them again: {', '.join(names)}.")

    def _optimizers(self, module: LightningModule) -> Any:
        # Built when the Trainer asks, so that it holds parameters that a callback or configure_model added.
        config = self.config_init[self.subcommand]
        optimizer = config.optimizer(module.parameters())
        scheduler = config.lr_scheduler(optimizer) if config.lr_scheduler else None
        return self.configure_optimizers(module, optimizer, scheduler)

    def fit(self, **kwargs: Any) -> None:
        options = self.config_init.fit.grow
        if options is None:
            self.trainer.fit(**kwargs)
            return
        if kwargs["ckpt_path"] is not None:
            raise ExtendError("Growth cannot resume from a checkpoint. Drop --ckpt_path.")
        module = self.model
        job = Job(module, self.datamodule, self.output)
        train, val = job.loader("train", module), job.loader("val", module)
        grow(module, train, val, steps=options.steps, patience=options.patience, trainer=self._step_trainer)

    def _step_trainer(self) -> Trainer:
        """A Trainer with new callbacks, and the run's loggers."""
        config = self.config.fit.trainer.clone()
        config.logger = False
        options = vars(self._command_parser.instantiate(Namespace(trainer=config)).trainer)
        options["logger"] = self.trainer.loggers or False
        options["max_epochs"] = config.max_epochs or MAX_EPOCHS
        options["default_root_dir"] = self.trainer.default_root_dir
        options["enable_checkpointing"] = bool(config.enable_checkpointing)
        return super().instantiate_trainer(**options)

    def predict(self, **kwargs: Any) -> None:
        callbacks_of(self.trainer).append(PredictionWriter(self.output, self.record.extension))
        kwargs["return_predictions"] = False
        self.trainer.predict(**kwargs)


@contextmanager
def _command_line(args: list[str]) -> Iterator[None]:
    """Lightning reads its arguments from sys.argv, and so do the processes that DDP starts."""
    before = sys.argv
    sys.argv = [before[0], *args]
    try:
        yield
    finally:
        sys.argv = before
