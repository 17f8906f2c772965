"""tinyconv: a small, fast compiler for convolutional networks.

Import or build a graph, compile it, and call the program:

    graph = tc.from_torch(model, example)  # or tc.from_onnx(path), or tc.Graph()
    program = tc.compile(graph)
    y = program(x)
    program.save("model.tinyconv")  # A later process starts at once, with tc.load.
"""

# The names here are those that run a compiled program. `api.py` has the rest, and is loaded when
# it is first used. Names are imported as `X as X`, which tells a type checker they are exported.

from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec
from typing import TYPE_CHECKING

from tinyconv import platforms  # noqa: F401 (first, since it refuses where the rest would fail)
from tinyconv.errors import CompilerError as CompilerError
from tinyconv.errors import Error as Error
from tinyconv.errors import FormatError as FormatError
from tinyconv.errors import GraphError as GraphError
from tinyconv.errors import InputError as InputError
from tinyconv.errors import LimitError as LimitError
from tinyconv.errors import ParseError as ParseError
from tinyconv.errors import ScheduleError as ScheduleError
from tinyconv.errors import TargetError as TargetError
from tinyconv.errors import UnsupportedError as UnsupportedError
from tinyconv.forks import IMPORTING as _IMPORTING
from tinyconv.program import Program as Program
from tinyconv.program.loading import load as load
from tinyconv.program.stream import Stream as Stream
from tinyconv.session import InferenceSession as InferenceSession

if TYPE_CHECKING:
    from tinyconv.api import *  # noqa: F403
else:

    def _is_export(name: str, value: object) -> bool:
        """Tells whether a global is a public class or function that the package itself defines."""
        is_ours = getattr(value, "__module__", "").startswith("tinyconv")
        return name in ("formula", "ops") or (is_ours and not name.startswith("_"))

    def _load_api() -> None:
        with _IMPORTING:
            everything = globals() | vars(_import_module("tinyconv.api"))
        exports = {name: x for name, x in everything.items() if _is_export(name, x)}
        globals().update(exports, __all__=list(exports))

    def __getattr__(name: str) -> object:
        if name[:1].isalpha() and name.isidentifier() and _find_spec(f"tinyconv.{name}"):
            return _import_module(f"tinyconv.{name}")  # `from tinyconv import cache` comes here.
        if name == "__all__" or not name.startswith("_"):
            _load_api()
        if name not in globals():
            raise AttributeError(f"module 'tinyconv' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        _load_api()
        return list(globals())
