"""The `tinyconv` command, for an .onnx, .pt2 or .tinyconv file.

`parser.py` defines the arguments, `loading.py` reads the model and its inputs, and `commands.py`
has one function for each command. `main` joins them, and turns errors into exit statuses.
"""

from __future__ import annotations

import sys
import traceback
from argparse import Namespace
from collections.abc import Sequence

import tinyconv as tc
from tinyconv.cli import commands
from tinyconv.cli.loading import load
from tinyconv.cli.parser import FAILURE, parse_arguments
from tinyconv.cli.progress import show_progress

INTERRUPTED = 130  # the status that shells give a process that Ctrl-C has ended


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, and returns its exit status."""
    options = parse_arguments(argv)
    try:
        return _run_command(options)
    except BrokenPipeError:
        sys.stdout = None  # Whoever was reading has seen enough, so there is nothing to flush.
        return 0
    except (tc.Error, OSError) as error:
        print("tinyconv: error:", *str(error).split(), file=sys.stderr)  # always on one line
        return FAILURE
    except MemoryError as error:
        print("tinyconv: error: out of memory:", error, file=sys.stderr)
        return FAILURE
    except Exception:
        # This is a bug, perhaps in a user's pass. Python would exit with 1, which means a mismatch.
        traceback.print_exc()
        return FAILURE
    except KeyboardInterrupt:
        return INTERRUPTED


def _run_command(options: Namespace) -> int:
    if options.command == "opt":  # It reads text, and not a model.
        return commands.opt(options)
    with show_progress(f"reading {options.model.name}"):
        graph, arrays = load(options)
    inputs = [arrays[port.name] for port in graph.inputs] if arrays else []
    status: int = options.action(options, graph, inputs)
    return status
