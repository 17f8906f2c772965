"""Encodes Python values and the package's records as JSON data, for a `.tinyconv` file.

    (Layout((0, 1)), [2.5, "n"])    ->    {"value": [3], "parts": [
                                              ["tuple", 0, 1],
                                              ["record", "tinyconv.ir.types", "Layout", [0], ...],
                                              ["list", 2.5, "n"],
                                              ["tuple", [1], [2]]]}

Whatever JSON cannot say directly is a *part*, and `[n]` refers to part n, which is an earlier one.
So what is shared is stored once, and a value of any depth needs no recursion.

A record is a dataclass or a NamedTuple. It is stored by its class's path and by the order of its
fields, so only the release that wrote it can read it. ir/storage.py has the form that lasts.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields
from importlib import import_module
from itertools import chain
from typing import Any

import numpy as np

from tinyconv.archive import Archive, ArrayTable, dtype_name, numpy_dtype
from tinyconv.errors import FormatError, UnsupportedError

IR = ("tinyconv.ir",)
OPTIONAL_PACKAGES = ("ml_dtypes", "torch")  # An install for serving may lack these.

_EXACT_INTEGERS = 1 << 53  # Any JSON reader keeps an integer below this.
_LARGEST_KEY = 1 << 12  # how many values a dict's key may expand to; hashing visits them all
_SEQUENCES = {"tuple": tuple, "list": list, "frozenset": frozenset}

Split = tuple[Iterable[Any], Callable[[list[Any]], Any]]
"""A value's children, and the function that makes its result from theirs."""


def fold(root: Any, split: Callable[[Any], Split | None]) -> Any:
    """Computes a value's result from its children's, without recursion, and once for each object.

    A value for which `split` gives None is its own result.
    """
    pending = object()
    results: dict[int, tuple[Any, Any]] = {}  # by id, with the object, so that the id stays its own
    stack: list[tuple[Any, Iterator[Any], Any, list[Any]]] = [(None, iter([root]), None, [])]
    while True:
        value, children, finish, done = stack[-1]
        for child in children:
            if id(child) in results:
                done.append(results[id(child)][1])
                if done[-1] is pending:
                    raise UnsupportedError(f"a {type(child).__name__} contains itself")
            elif (parts := split(child)) is None:
                done.append(child)
            else:
                results[id(child)] = child, pending
                stack.append((child, iter(parts[0]), parts[1], []))
                break
        else:
            stack.pop()
            if not stack:
                return done[0]
            results[id(value)] = value, finish(done)
            stack[-1][3].append(results[id(value)][1])


def _is_among(module: str, modules: Collection[str]) -> bool:
    return any(f"{module}.".startswith(f"{outer}.") for outer in modules)


def _record_fields(kind: type) -> Sequence[str] | None:
    """Returns the fields of a class if it is a record."""
    if "__dataclass_fields__" in vars(kind):
        return [field.name for field in fields(kind) if field.init]
    return vars(kind).get("_fields") if issubclass(kind, tuple) else None


def _is_plain(value: Any) -> bool:
    """Tells whether JSON holds a value exactly."""
    if type(value) is int:
        return abs(value) < _EXACT_INTEGERS
    if type(value) is float:
        return math.isfinite(value)
    if type(value) is str:  # JSON would join two surrogates into one character.
        return value.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in value)
    return value is None or type(value) is bool


def _describe(value: Any, arrays: ArrayTable) -> tuple[str, Iterable[Any]] | None:
    """Returns the tag and the items of a value's part, or None for a record or a stranger."""
    kind = type(value)
    if kind is frozenset:  # A set's order differs between processes.
        return "frozenset", sorted(value, key=repr)
    if kind in (tuple, list):
        return kind.__name__, value
    if kind is dict:
        return "dict", chain.from_iterable(value.items())
    if kind is int:
        return "int", [hex(value)]
    if kind is float:
        return "float", [str(value)]
    if kind is str:
        return "str", [value.encode(errors="surrogatepass").hex()]
    if kind is range:
        return "range", [value.start, value.stop, value.step]
    if kind is bytes:
        return "bytes", [arrays.add_bytes(value)]
    if isinstance(value, np.ndarray):
        return "array", [arrays.add(value)]
    if isinstance(value, np.generic):
        return "scalar", [dtype_name(value.dtype), value.tobytes().hex()]
    if isinstance(value, np.dtype):
        return "dtype", [dtype_name(value)]
    return None


def _describe_record(value: Any, modules: Collection[str]) -> tuple[str, Iterable[Any]] | None:
    kind = type(value)
    if not _is_among(kind.__module__, modules) or (names := _record_fields(kind)) is None:
        return None
    return "record", [kind.__module__, kind.__name__, *(getattr(value, x) for x in names)]


def refuse(value: Any) -> Any:
    """Raises the error for a value that no file can hold."""
    if hasattr(value, "__qualname__"):
        what = f"the {'class' if isinstance(value, type) else 'function'} {value.__qualname__}"
    else:
        what = f"an object of the class {type(value).__module__}.{type(value).__qualname__}"
    raise UnsupportedError(
        f"cannot save {what}; a file holds only numbers, strings, arrays and containers of those"
    )


def encode(
    value: Any,
    arrays: ArrayTable,
    modules: Collection[str] = ("tinyconv",),
    stand_in: Callable[[Any], Any] = refuse,
    *,
    is_read_only: bool = False,
) -> Any:
    """Returns JSON data for a value, and adds its arrays and bytes to `arrays`.

    It takes the records of `modules`. `stand_in` is given each object of any other type, and
    returns a value to store in its place. Equal values are stored once, but equal lists and dicts
    only if `is_read_only`, since they then come back as one object.
    """
    parts: list[list[Any]] = []
    numbers: dict[Any, int] = {}

    def split(value: Any) -> Split | None:
        if _is_plain(value):
            return None
        described = _describe(value, arrays) or _describe_record(value, modules)
        tag, items = described or ("object", [stand_in(value)])
        hasher: Any = type(value).__hash__
        is_merged = is_read_only if hasher is None else hasher is not object.__hash__

        def add_part(items: list[Any]) -> list[int]:
            part = [tag, *items]
            number = numbers.setdefault(repr(part) if is_merged else len(parts), len(parts))
            if number == len(parts):
                parts.append(part)
            return [number]

        return items, add_part

    return {"value": fold(value, split), "parts": parts}


@contextmanager
def reading(archive: Archive) -> Iterator[None]:
    """Makes a FormatError of whatever a block raises because the file's content makes no sense."""
    try:
        yield
    except (FormatError, UnsupportedError, MemoryError, OSError):
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name in OPTIONAL_PACKAGES:
            raise UnsupportedError(f"{archive.path!r} needs {error.name}; install it") from None
        raise archive.invalid(f"{type(error).__name__}: {error!s:.300}") from error


def _make_record(modules: Collection[str], module: str, name: str, *values: Any) -> Any:
    if not _is_among(module, modules):
        raise ValueError(f"a record of the module {module!r} does not belong here")
    kind = vars(import_module(module))[name]
    if not isinstance(kind, type) or kind.__module__ != module:
        raise ValueError(f"{module} defines no class {name}")
    names = _record_fields(kind)
    if names is None or len(names) != len(values):
        raise ValueError(f"{name} is no record of {len(values)} fields")
    record = kind(*values)
    if hasattr(kind, "_hash"):
        # Hashing a deep record at once would overflow the stack, so each level caches its own.
        with suppress(TypeError):
            hash(record)
    return record


def _make(tag: str, items: list[Any], archive: Archive) -> Any:
    """Undoes `_describe`, for all but records."""
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](items)
    match tag, *items:
        case "dict", *_:
            return dict(zip(items[::2], items[1::2], strict=True))
        case "int", str(digits):
            return int(digits, 16)
        case "float", str(text):
            return float(text)
        case "str", str(digits):
            return bytes.fromhex(digits).decode(errors="surrogatepass")
        case "range", int(start), int(stop), int(step):
            return range(start, stop, step)
        case "bytes", int(number):
            return archive.bytes(number)
        case "array", int(number):
            return archive.array(number)
        case "scalar", str(dtype), str(digits):
            (scalar,) = np.frombuffer(bytes.fromhex(digits), numpy_dtype(dtype))
            return scalar
        case "dtype", str(dtype):
            return numpy_dtype(dtype)
    raise ValueError(f"it has a wrong part of the kind {tag!r}")


def decode(
    data: Any,
    archive: Archive,
    modules: Collection[str] = IR,
    revive: Callable[[Any], Any] | None = None,
) -> Any:
    """Undoes `encode`, or raises FormatError.

    It makes only the records of `modules` and of the modules inside those, and imports nothing
    else. `revive` undoes `stand_in`.
    """
    values: list[Any] = []
    sizes: list[int] = []  # how many values each part expands to, if that could be a key

    def value_of(item: Any) -> Any:
        match item:
            case None | int() | float() | str():
                return item
            case [int(number)] if 0 <= number < len(values):
                return values[number]
        raise ValueError(f"part {len(values)} has a wrong reference")

    def size_of(item: Any) -> int:
        return sizes[item[0]] if type(item) is list else 1

    with reading(archive):
        for tag, *items in data["parts"]:
            children = list(map(value_of, items))
            keys = items[::2] if tag == "dict" else items if tag == "frozenset" else ()
            if any(size_of(key) > _LARGEST_KEY for key in keys):
                raise ValueError(f"part {len(values)} has too large a key")
            if tag == "record":
                values.append(_make_record(modules, *children))
            elif tag == "object" and revive:
                values.append(revive(*children))
            else:
                values.append(_make(tag, children, archive))
            is_tuple = isinstance(values[-1], tuple)
            sizes.append(1 + min(sum(map(size_of, items)), _LARGEST_KEY) if is_tuple else 1)
        return value_of(data["value"])


# A user's classes


def imported_class(module: str, name: str) -> type | None:
    """Returns a class if its module has been imported. It runs no import, and no `__getattr__`."""
    found: Any = sys.modules.get(module)
    for word in name.split("."):
        # Even `vars` would wake a module that loads lazily.
        is_module = issubclass(type(found), type(sys))
        if not is_module and not issubclass(type(found), type):
            return None
        found = (object.__getattribute__(found, "__dict__") if is_module else vars(found)).get(word)
    return found if issubclass(type(found), type) else None


def class_path(kind: type) -> tuple[str, str]:
    """Returns the module and the name by which `find_class` finds a user's class."""
    path = kind.__module__, kind.__qualname__
    if imported_class(*path) is not kind:
        raise UnsupportedError(
            f"cannot save {'.'.join(path)}, since a file holds only its name, and that does not "
            "lead to it; define the class at the top level of a module"
        )
    return path


def find_class(module: str, name: str) -> type:
    """Returns the class that a file names, or raises UnsupportedError."""
    kind = imported_class(module, name)
    if kind is None:
        advice = "define it first" if module in sys.modules else f"import {module} first"
        raise UnsupportedError(f"the file needs the class {module}.{name}; {advice}")
    return kind
