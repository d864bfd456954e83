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
    SaveConfigCallback,
)
from lightning.pytorch.loggers import CSVLogger

from ..data.files import FileData
from ..errors import ExtendError
from ..model.storage import reading
from ..modules.base import ExtendModule
from ..modules.grow import MAX_EPOCHS, grow
from ..runtime.internals import callbacks_of
from .job import EXTENSION, Job, ShortHelp, add_output_argument, output_folder
from .predictions import PredictionWriter


@dataclass
class Grow:
    """The options of ``lx.grow``.

    Args:
        steps: The most layers to add.
        patience: A step's training stops after this many validations without a lower loss.
    """

    steps: int = 3
    patience: int = 3


class SaveConfig(SaveConfigCallback):
    """Keeps the full config in the output folder, under a name that is not the user's own file."""

    def save_config(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        path = Path(self.config.output, f"{getattr(stage, 'value', stage)}.config.yaml")
        config = self.config.clone()
        config.ckpt_path = None  # a later command would take the checkpoint that fit resumed from for its result
        self.parser.save(config, path, skip_unset=False, overwrite=True, multifile=False)


class ExtendCLI(LightningCLI):
    """A LightningCLI that keeps a job's files in one folder: the extension, predictions, logs and config."""

    def __init__(self, args: list[str]) -> None:
        self.args = args
        with _command_line(args):
            super().__init__(
                save_config_callback=SaveConfig,
                save_config_kwargs={"save_to_log_dir": False},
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
        self.output = output_folder(config, config.config or self.config.config)
        self.output.mkdir(parents=True, exist_ok=True)  # now, so that a folder that cannot be written costs no run
        config.output = str(self.output)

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
        names_a_checkpoint = config.ckpt_path is not None and not Path(config.ckpt_path).is_dir()
        if ours and self.subcommand != "fit" and not names_a_checkpoint:
            self.model = Job(self.model, self.datamodule, self.output, config.ckpt_path).trained()
            config.ckpt_path = None
        if self.subcommand != "fit":  # Only fit writes checkpoints.
            warnings.filterwarnings("ignore", "The dirpath has changed")
        if isinstance(self.datamodule, FileData) and not self.datamodule.num_workers:
            warnings.filterwarnings("ignore", ".*does not have many workers")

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

    def after_fit(self) -> None:
        is_a_trial = self.config.fit.trainer.fast_dev_run
        if isinstance(self.model, ExtendModule) and self.trainer.is_global_zero and not is_a_trial:
            self.model.save(self.output / EXTENSION)
            print(f"Saved the extension to {self.output / EXTENSION}")

    def predict(self, **kwargs: Any) -> None:
        callbacks_of(self.trainer).append(PredictionWriter(self.output))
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
