"""The ways to make a graph: `builder` has the functions, and `pytorch` and `onnx` call them."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from tinyconv.errors import UnsupportedError
from tinyconv.forks import IMPORTING


def onnx_importer() -> Any:
    """Returns the module `onnx.importer`, or raises if the optional onnx package is missing."""
    if find_spec("onnx") is None:
        raise UnsupportedError("reading ONNX needs the onnx package; install the `onnx` extra")
    with IMPORTING:
        return import_module("tinyconv.frontends.onnx.importer")
