"""Checks an exported program against its module, where a trace can have missed something.

A trace sees one call, with symbols for sizes. It misses state that the module keeps in Python, and
code that acts otherwise on a symbol than on a number. So the two run in turn on random inputs. An
attribute that is still changing after that, such as a counter, could matter many calls later. It is
replaced by a poison value, `_Unknown`, to see whether any result depends on it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import torch

from tinyconv.errors import GraphError, InputError, UnsupportedError
from tinyconv.frontends.pytorch.attributes import (
    ABSENT,
    Entries,
    Snapshot,
    copy_arrays,
    have_same_value,
)
from tinyconv.frontends.pytorch.exported import known_placeholders
from tinyconv.frontends.pytorch.exporting import Export, as_example, with_strides
from tinyconv.torch_internals import map_tensors, tensors_in, tree_map

CALLS = 3  # The first may fill a cache, and the next two show what keeps changing.
LONG_LIST = 1 << 16  # the length that stands for that of a list which has grown for many calls
MOST_NAMES_SHOWN = 4

# It takes the module's arguments as one sequence, and returns its results.
ModuleCall = Callable[[Sequence[Any]], Any]


class _Unknown:
    """Stands for a value of a later call. Arithmetic spreads it, and a branch on it raises."""

    __array_ufunc__ = None  # This makes NumPy leave its operators to the methods below.

    def _spread(self, *args: Any, **kwargs: Any) -> _Unknown:
        return self

    def _refuse(self, *args: Any) -> NoReturn:
        raise ValueError("this value changes from call to call")

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> _Unknown:
        return cls()

    def __getattr__(self, name: str) -> _Unknown:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __format__(self, spec: str) -> str:
        return "?"

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _spread
    __truediv__ = __rtruediv__ = __floordiv__ = __mod__ = __pow__ = _spread
    __call__ = __getitem__ = __setitem__ = _spread
    __bool__ = __eq__ = __iter__ = _refuse


def _as_function(export: Export) -> ModuleCall:
    """Makes a function that runs the program, and keeps its buffers from call to call."""
    exported, fork = export.program, export.fork.map(_as_function) if export.fork else None
    known = {node: copy_arrays(value) for node, value in known_placeholders(exported).items()}
    placeholders = exported.graph.find_nodes(op="placeholder")

    def run(arguments: Sequence[Any]) -> Any:
        tensors = iter(tensors_in(arguments))
        inputs = [known[node] if node in known else next(tensors) for node in placeholders]
        with torch.no_grad():
            results = exported.graph_module(*inputs)
        return fork.taken(results[0])(arguments) if fork else results

    return run


def _random_like(example: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Returns a random tensor. Integers stay in the example's range, since they may be indices."""
    if not example.numel():
        return example
    if example.is_floating_point():
        values = torch.randn(example.shape, generator=generator)
    else:
        low, high = int(example.min()), max(int(example.max()), 1)
        values = torch.randint(low, max(high + 1, low + 1), example.shape, generator=generator)
    return with_strides(example, example).copy_(values)


def _outcome(call: ModuleCall, arguments: Sequence[Any]) -> list[torch.Tensor] | None:
    """Returns the results and then the arguments, as a call leaves them, or None if it fails."""
    copies = tree_map(as_example, arguments)
    try:
        results = call(copies)
        return [x.detach().clone() for x in tensors_in((results, copies))]
    except Exception:
        return None


def _are_close(got: torch.Tensor, want: torch.Tensor) -> bool:
    """Compares integers exactly, and floats to half of their digits."""
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    if not (want.is_floating_point() and want.numel()):
        return torch.equal(got, want)
    # Eager torch has fused kernels that a trace does without.
    bound = max(torch.finfo(want.dtype).eps, torch.finfo(torch.float32).eps) ** 0.5
    scale = float(want.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(got.double(), want.double(), 0, bound * scale, equal_nan=True)


class _Lockstep:
    """Calls an exported program, and something that should mean the same, on the same inputs."""

    def __init__(self, export: Export, other: ModuleCall) -> None:
        self._examples = export.examples
        self._exported = _as_function(export)
        self._other = other
        self._generator = torch.Generator().manual_seed(0)

    def next_call_agrees(self) -> bool:
        """Makes one more call of each. If there is no way to run the program, they agree."""
        if any(x.is_meta for x in tensors_in(self._examples)):
            return True
        random_inputs = map_tensors(lambda x: _random_like(x, self._generator), self._examples)
        with torch.random.fork_rng(devices=[]):
            for arguments in (random_inputs, self._examples):  # Random ones may be invalid.
                with torch.random.fork_rng(devices=[]):  # Both then draw the same numbers.
                    expected = _outcome(self._exported, arguments)
                if expected is not None:
                    actual = _outcome(self._other, arguments) or []
                    return len(actual) == len(expected) and all(map(_are_close, actual, expected))
        return True  # An op that only a converter defines cannot run in torch.


def exports_agree(first: Export, second: Export) -> bool:
    """Tells whether two exports of one module compute the same."""
    return _Lockstep(first, _as_function(second)).next_call_agrees()


def _copy_entries(module: torch.nn.Module) -> dict[str, list[Entries]]:
    """Returns a copy of what each holder has now, by path. Several holders can have one path."""
    copies: dict[str, list[Entries]] = {}
    for holder, entries in Snapshot(module).holders:
        copy = {key: copy_arrays(value) for key, value in entries.items()}
        copies.setdefault(holder.path, []).append(copy)
    return copies


def _poison_changes(
    module: torch.nn.Module, earlier: dict[str, list[Entries]], written: Collection[str]
) -> list[str]:
    """Replaces by `_Unknown` each entry that differs from `earlier`, and returns their paths.

    It spares the buffers and parameters that are named in `written`, and uses up `earlier`.
    """
    tensors = dict(module.named_buffers(remove_duplicate=False))
    tensors |= dict(module.named_parameters(remove_duplicate=False))
    spared = {id(tensors[name]) for name in written if name in tensors}
    paths = []
    for holder, entries in Snapshot(module).holders:
        old = earlier[holder.path].pop(0) if earlier.get(holder.path) else entries
        changed_keys = [
            key
            for key, value in entries.items()
            if id(value) not in spared and not have_same_value(old.get(key, ABSENT), value)
        ]
        if not changed_keys:
            continue
        if isinstance(holder.target, list | deque):
            # Every item may move, as in a delay line, and a list that grows will be long.
            paths.append(holder.path)
            length = LONG_LIST if len(entries) > len(old) else len(entries)
            holder.write(dict.fromkeys(range(length), _Unknown()))
        else:
            paths += map(holder.path_of, changed_keys)
            holder.write(entries | dict.fromkeys(changed_keys, _Unknown()))
    return paths


def _refuse_state(paths: Sequence[str]) -> NoReturn:
    names = list(dict.fromkeys(paths))
    listed = ", ".join(names[:MOST_NAMES_SHOWN])
    if len(names) > MOST_NAMES_SHOWN:
        listed += " and more"
    raise UnsupportedError(
        f"the module changes {listed} as it runs, and a later call depends on that; keep state in "
        "a buffer of one shape (register_buffer), which program.stream() carries; or use "
        'torch.compile(module, backend="tinyconv"); or pass the state in and out as tensors'
    )


def _check_example_is_taken(export: Export) -> None:
    """Raises if the example itself goes to a side of an `if` that could not be traced."""
    try:
        with torch.random.fork_rng(devices=[]):
            _as_function(export)(tree_map(as_example, export.examples))
    except InputError as error:
        raise GraphError(f"torch cannot export the module with these inputs: {error}") from None
    except Exception:  # An op that only a converter defines cannot run in torch.
        return


def check_against_module(
    module: torch.nn.Module, export: Export, written: Collection[str], has_dynamic_sizes: bool
) -> None:
    """Raises UnsupportedError if the module's calls are not the exported program's.

    `written` names the buffers and parameters that the program itself writes. The module runs on
    copies of its tensors, and is left as it was.
    """
    if any(path.fork and len(path.fork.traced) < 2 for path in export.paths()):
        _check_example_is_taken(export)
    if not (export.changed or has_dynamic_sizes):
        return
    lockstep = _Lockstep(export, lambda arguments: module(*arguments))
    with (
        Snapshot(module).with_copied_arrays(),
        torch.set_grad_enabled(torch.is_grad_enabled()),  # The module may switch it.
    ):
        if not lockstep.next_call_agrees():
            if not has_dynamic_sizes:
                _refuse_state(export.changed)
            raise UnsupportedError(
                "the module gives other results than its trace with dynamic sizes, as after a test "
                "such as isinstance(size, int); import it without `shapes`"
            )
        if not export.changed:
            return
        for _ in range(CALLS - 1):
            before_last_call = _copy_entries(module)
            if not lockstep.next_call_agrees():
                _refuse_state(export.changed)
        still_changing = _poison_changes(module, before_last_call, written)
        if still_changing and not lockstep.next_call_agrees():
            _refuse_state(still_changing)
