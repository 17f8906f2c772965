"""Turns the command line's options into the arguments of `tc.compile`."""

from __future__ import annotations

import pkgutil
import runpy
from argparse import Namespace
from typing import Any

import tinyconv as tc
from tinyconv.compiler.options import Options
from tinyconv.frontends.arguments import precision


def target_options(options: Namespace) -> dict[str, Any]:
    """Returns the arguments that choose a target, which `opt` takes too."""
    return {
        "target": options.target,
        "emulate": options.emulate,
        "arch": next(iter(options.archs), None),
        "threads": options.threads,
        "layout": options.layout,
        "winograd": not options.no_winograd,
        "precision": precision(options.precision),
    }


def compile_options(options: Namespace) -> dict[str, Any]:
    """Returns all the keyword arguments for `tc.compile` or `tc.tune`."""
    arguments: dict[str, Any] = {
        "typical": size_hints(options),
        "algorithms": dict(map(_layer_and_algorithm, options.algorithms)),
        "passes": list(map(load_pass, options.passes)),
    }
    if options.seed is not None:
        arguments["seed"] = options.seed
    if options.choices:
        arguments["choices"] = options.choices
    return target_options(options) | arguments


def asks_for_other_code(options: Namespace) -> bool:
    """Tells whether the command line has any option that a saved program's code may not follow."""
    steering = options.shape, options.typical, options.algorithms, options.passes, options.choices
    is_seeded = options.seed is not None
    return any(steering) or is_seeded or Options(**target_options(options)) != Options()


def size_hints(options: Namespace) -> dict[str, int]:
    """Reads each --typical, such as "h=512,w=512"."""
    hints = {}
    for text in options.typical:
        for item in text.split(","):
            name, _, size = item.rpartition("=")
            if not name.strip() or not size.strip().isdecimal():
                whole = ",".join(options.typical)
                raise tc.InputError(f"--typical is {whole!r}; write it as h=512,w=512")
            hints[name.strip()] = int(size)
    return hints


def load_pass(text: str) -> Any:
    """Returns the user's function that FILE.py:FUNCTION or MODULE:FUNCTION names."""
    source, _, name = text.rpartition(":")
    try:
        if source.endswith(".py"):
            return runpy.run_path(source)[name]
        return pkgutil.resolve_name(text)
    except (ImportError, AttributeError, KeyError, ValueError, SyntaxError) as error:
        raise tc.InputError(
            f"cannot load the pass {text!r} ({type(error).__name__}: {error}); "
            "write FILE.py:FUNCTION or MODULE:FUNCTION"
        ) from None


def _layer_and_algorithm(text: str) -> tuple[str, str]:
    layer, _, algorithm = text.rpartition("=")
    if not layer:
        raise tc.InputError(f"--algorithm is {text!r}; write LAYER=ALGORITHM")
    return layer, algorithm
