"""The `haframe-fast` command. Each command is a module with `add_arguments(parser)` and `run(args)`."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout

from .._core.version import __version__
from ..errors import BackendError

COMMANDS = {
    "demo": "train on generated data and time the loss; needs no files",
    "fit": "train a head on stored embeddings, beside a cross-entropy baseline",
    "predict": "write a fitted model's named predictions as CSV",
    "inspect": "show how a taxonomy file is read",
    "build": "store the frame of a taxonomy",
    "check": "list the back ends and compare each with the reference",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="haframe-fast", description="Hierarchy-aware classification.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if arguments and arguments[0] == name:  # the other commands' modules are not imported
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(arguments)
    try:
        with _whole_output():
            return args.run(args) or 0
    except BrokenPipeError:  # as in `haframe-fast predict ... | head`, where the reader has what it wants
        return 0 if args.command == "predict" else 141
    except (ValueError, OSError, BackendError) as error:
        print(f"haframe-fast: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


@contextmanager
def _whole_output() -> Iterator[None]:
    """Give standard output a buffer. With none, Python drops the part of a write that a full disk refuses."""
    stream = sys.__stdout__
    if stream is None or stream is not sys.stdout or stream.isatty():
        yield
        return
    stream.flush()
    descriptor, encoding, errors = stream.fileno(), stream.encoding, stream.errors
    with (
        open(descriptor, "w", buffering=1, encoding=encoding, errors=errors, closefd=False) as buffered,
        redirect_stdout(buffered),
    ):
        yield
