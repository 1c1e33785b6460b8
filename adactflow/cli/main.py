"""The entry point. It imports a command's module on demand, since torch is slow to import."""

import argparse
import errno
import importlib
import io
import os
import sys

from adactflow import __version__
from adactflow.errors import UsageError, check_choice

# For each command, the module of this package whose `run_command` runs it, and a description.
COMMANDS = {
    "fit": ("training", "Train a model, then test its best checkpoint."),
    "validate": ("training", "Score a checkpoint on the validation rows."),
    "test": ("training", "Score a checkpoint on the test rows."),
    "predict": ("deployment", "Write a checkpoint's predictions for new data."),
    "export": ("deployment", "Export a model as ONNX or torch.export, or curves as JSON."),
    "plot": ("deployment", "Draw a checkpoint's learned activations."),
    "compare": ("training", "Compare activations or optimizers over folds and seeds."),
    "plugins": ("plugins", "List activations, optimizers and backbones, or describe one."),
}


def main(argv: list[str] | None = None) -> int:
    """Run the command line `argv`, by default that of the process, and return the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a Windows console lacks most characters
        sys.stdout.reconfigure(errors="backslashreplace")
    command_lines = [f"  {name:<10}{text}" for name, (_, text) in COMMANDS.items()]
    parser = argparse.ArgumentParser(
        prog="adactflow",
        description="Train networks with learnable activations. Try: adactflow fit --config digits",
        epilog="\n".join(["commands:", *command_lines]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"adactflow {__version__}")
    parser.add_argument("command", help="one of the commands below")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see adactflow COMMAND --help")
    args = parser.parse_args((sys.argv[1:] if argv is None else argv) or ["--help"])
    try:
        check_choice("command", args.command, COMMANDS)
        module_name, description = COMMANDS[args.command]
        module = importlib.import_module(f"adactflow.cli.{module_name}")
        module.run_command(args.command, args.arguments, description)
        sys.stdout.flush()
    except UsageError as error:
        return _report_failure(f"error: {error}", 2)
    except BrokenPipeError:
        # Python would otherwise fail again when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _report_failure("Stopped by a closed pipe.", 141)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        return _report_failure(f"error: Cannot write ({error.strerror}); free some space.", 2)
    except KeyboardInterrupt as interrupt:
        return _report_failure(str(interrupt) or "Stopped.", 130)
    return 0


def _report_failure(message: str, exit_status: int) -> int:
    """Write `message` to stderr as one line, and return `exit_status`."""
    sys.stderr.write(f"adactflow: {' '.join(message.split())}\n")
    return exit_status
