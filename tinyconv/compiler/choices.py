"""`Choices`: the schedules that the tuner has found, with what they are for, and their file."""

from __future__ import annotations

import json
import numbers
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tinyconv.errors import GraphError
from tinyconv.files import replace_files
from tinyconv.ir import ops
from tinyconv.ir.graph import Network
from tinyconv.ir.schedules import Steps, sections
from tinyconv.ir.target import Cpu
from tinyconv.ir.text.values import format_attributes
from tinyconv.passes.choice import Setting
from tinyconv.passes.loop.schedule import Schedule

FORMAT = 1
KINDS = ("algorithm", "tiling")  # of titles, in the order of `Schedule.auto`'s arguments


def describe_setting(setting: Setting) -> str:
    """Names all that a timing depends on. Stored choices hold this text."""
    target = setting.target
    if isinstance(target, Cpu):
        where = f"{target.model}, {target.lanes('float32')} lanes, {target.threads} threads"
    else:
        where = f"sm_{target.capability}, {target.processors} processors"
    text = f"{where}, {target.precision or 'float32'}, layout {setting.layout}"
    return text if setting.winograd else f"{text}, no winograd"


def signatures(network: Network) -> dict[str, str]:
    """Says, for each layer, what it computes and from what. Stored choices hold these too."""
    calls: dict[str, list[str]] = {}
    network = network.flattened
    for node in network.nodes:
        if not isinstance(node.op, ops.Constant):
            parts = [*(str(x.type) for x in network.operands(node)), *format_attributes(node.op)]
            calls.setdefault(node.layer, []).append(f"{node.op.label}({', '.join(parts)})")
    return {layer: " ".join(texts) for layer, texts in calls.items()}


def _check_type(what: str, value: object, wanted: type, name: str) -> None:
    if not isinstance(value, wanted):
        raise GraphError(f"{what} is {type(value).__name__}; it must be {name}")


@dataclass(frozen=True)
class Choices:
    """Algorithms and tilings that were timed faster than the planner's. `compile` takes them."""

    target: str
    # For each layer its "signature", and from names of nodes to their "algorithm" and "tiling".
    layers: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    speedup: float = 1.0  # of a whole call, as the tuner measured it

    def __post_init__(self) -> None:
        _check_type("target", self.target, str, "text")
        _check_type("speedup", self.speedup, numbers.Real, "a number")
        _check_type("layers", self.layers, Mapping, "a dict")
        for layer, own in self.layers.items():
            _check_type(f"the layer {layer!r}", own, Mapping, "a dict")
            for kind in KINDS:
                _check_type(f"the {kind} of {layer!r}", own.get(kind, {}), Mapping, "a dict")
                for node, text in own.get(kind, {}).items():
                    _check_type(f"the {kind} of the node {node!r}", text, str, "text")

    def save(self, path: str | os.PathLike[str]) -> None:
        text = json.dumps({"format": FORMAT, **vars(self)}, indent=2)
        replace_files({Path(path): text + "\n"})

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Choices:
        try:
            stored = json.loads(Path(path).read_bytes())
            _check_type("the whole", stored, Mapping, "a dict")
            if stored["format"] != FORMAT:
                raise ValueError(f"it has format {stored['format']!r}, and this is {FORMAT}")
            return Choices(stored["target"], stored["layers"], stored["speedup"])
        except KeyError as error:
            raise GraphError(f"{str(path)!r} is no file of choices: it lacks {error}") from None
        except (ValueError, TypeError, RecursionError) as error:
            raise GraphError(f"{str(path)!r} is no file of choices: {error}") from None

    @property
    def schedules(self) -> dict[str, Schedule]:
        """Gives each layer's choices as a schedule, which `compile(schedules=...)` takes too."""
        schedules = {}
        for layer in self.layers:
            schedule = Schedule()
            for kind, node, title in self._titles(layer):
                schedule = schedule.select(node).auto(**{kind: title})
            if schedule.steps:
                schedules[layer] = schedule
        return schedules

    @staticmethod
    def of(target: str, network: Network, schedules: Mapping[str, Schedule]) -> Choices:
        """Makes choices of schedules that only name the planner's candidates, with `auto`."""
        known = signatures(network)
        layers: dict[str, dict[str, Any]] = {}
        for layer, schedule in schedules.items():
            own: dict[str, Any] = layers.setdefault(layer, {"signature": known.get(layer)})
            for node, run in sections(schedule.steps):
                for _, *titles in run:
                    for kind, title in zip(KINDS, titles, strict=False):
                        if title:
                            own.setdefault(kind, {})[node] = title
        return Choices(target, layers)

    def _titles(self, layer: str) -> list[tuple[str, str, str]]:
        own = self.layers[layer]
        return [(kind, node, title) for kind in KINDS for node, title in own.get(kind, {}).items()]

    def __str__(self) -> str:
        lines = [f"{self.speedup:.3f} times as fast on {self.target}"]
        for layer in self.layers:
            lines += [f"{node}: {title}" for _, node, title in self._titles(layer)]
        return "\n".join(lines)


def applicable_schedules(choices: Any, network: Network, setting: Setting) -> dict[str, Steps]:
    """Returns the schedules of those choices that fit the graph, and warns of the rest."""
    if isinstance(choices, str | os.PathLike):
        choices = Choices.load(choices)
    if not isinstance(choices, Choices):
        raise GraphError(f"choices is {choices!r}; give the result of tc.tune, or its file")
    if choices.target != (here := describe_setting(setting)):
        message = f"tinyconv: the choices are skipped: they are for {choices.target}, not {here}"
        warnings.warn(message, stacklevel=3)
        return {}
    known = signatures(network)
    fits = [
        n for n, own in choices.layers.items() if n in known and own.get("signature") == known[n]
    ]
    if others := ", ".join(repr(name) for name in choices.layers if name not in fits):
        message = f"tinyconv: the choices for {others} are skipped: the graph has no such layers"
        warnings.warn(message, stacklevel=3)
    return {name: own.steps for name, own in choices.schedules.items() if name in fits}
