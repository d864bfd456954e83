"""The ``lightning-extend`` command. Nothing heavy is imported until a subcommand runs."""

import errno
import io
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from ..errors import ExtendError, nearest
from .signals import run_until_signalled

TRAINER_COMMANDS = {
    "fit": "train, or grow layer by layer, and save the extension",
    "validate": "run the validation data through the saved extension",
    "test": "run the test data through the saved extension",
    "predict": "write a table of predictions",
}
# Each is the function of that name in the module of that name.
TOOLS = {
    "demo": "teach a nine-digit classifier the tenth digit; needs no arguments or network",
    "audit": "rank old rows that may belong to a new class, in a table for review",
    "thresholds": "carry 'act above t' rules over to the new model",
    "compare": "compare two models on a test set; exits with 1 past your limits",
    "export": "write a native, torch.export or ONNX model that needs no part of this package",
    "dashboard": "build a Weights & Biases workspace",
}
EXTRAS = {"sklearn": "demo", "wandb_workspaces": "dashboard", "torchvision": "timm"}
EXTRAS |= {name: name for name in ("timm", "transformers", "peft")}
EXTRAS |= dict.fromkeys(("onnx", "onnxscript", "onnxruntime"), "onnx")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. The status is 0, 1 if a limit was passed, 2 for bad input, or 128 plus a signal's number."""
    args = list(sys.argv[1:] if argv is None else argv)
    if not args or args[0] in ("-h", "--help"):
        print(_usage())
        return 0
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # so that class_path finds the user's own modules
    _escape_unprintable_output()
    try:
        with warnings.catch_warnings():
            # Lightning's own use of its libraries, which a user can do nothing about.
            warnings.filterwarnings("ignore", r"(?s).*(LeafSpec|will be removed in v5\.0\.0|JsonargparseDeprecation)")
            return run_until_signalled(lambda: _run(args))
    except Exception as error:
        if (message := _explained(error)) is None:
            raise
        print(f"error: {message}", file=sys.stderr)
        return 2


def _escape_unprintable_output() -> None:
    """A class name that the terminal's encoding lacks must not end a run."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")


def _explained(error: BaseException | None) -> str | None:
    """The message of a mistake in the input. The parser wraps what constructors raise."""
    if isinstance(error, ExtendError | PermissionError | FileExistsError | FileNotFoundError):
        return str(error)
    if isinstance(error, NotADirectoryError | IsADirectoryError):
        return str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):
        return f"Cannot write {error.filename or 'a file'}: {error.strerror}. Make room there, or set another output."
    if isinstance(error, ModuleNotFoundError) and error.name in EXTRAS:
        return f"This needs {error.name}. {_how_to_install(EXTRAS[error.name])}"
    return None if error is None else _explained(error.__cause__)


def _how_to_install(extra: str) -> str:
    advice = f"Install this package with its '{extra}' extra."
    if extra == "onnx" and sys.version_info >= (3, 15):
        return f"{advice} ONNX Runtime may have no build for this Python yet: then use 3.14, or --format program."
    return advice


def _run(args: list[str]) -> int:
    from .config_files import check_config_files

    check_config_files(args)
    command = args[0]
    if command in TOOLS:
        from .job import run_tool

        return run_tool(getattr(import_module(f".{command}", __name__), command), args[1:])
    if command not in TRAINER_COMMANDS and not command.startswith("-"):
        raise ExtendError(f"{command!r} is not a command. Try {nearest(command, TRAINER_COMMANDS | TOOLS)}.")
    from .trainer import ExtendCLI

    ExtendCLI(args)
    return 0


def _usage() -> str:
    commands = "\n".join(f"  {name:<12}{text}" for name, text in (TRAINER_COMMANDS | TOOLS).items())
    return (
        "usage: lightning-extend COMMAND [--config JOB.yaml] [options]\n\n"
        "Add a class, an output or a layer to a trained network, with its old outputs unchanged.\n\n"
        f"commands:\n{commands}\n\nlightning-extend COMMAND --help lists a command's options."
    )
