"""`tc.InferenceSession`, which takes the place of ONNX Runtime's class of that name.

This module has the interface. `model.py` turns the model into a program, or finds it in the cache.
"""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from tinyconv.compiler.options import Options
from tinyconv.errors import GraphError, InputError, UnsupportedError
from tinyconv.program import Program
from tinyconv.session.model import OnnxModel

if TYPE_CHECKING:
    from tinyconv.ir.evaluate import Array

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"


class NodeArg(NamedTuple):
    """Describes an input or an output, as the model declares it."""

    name: str
    type: str  # such as "tensor(float)"
    shape: list[int | str | None]


class ModelMetadata(NamedTuple):
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """Runs an ONNX model, with the arguments and the methods of ONNX Runtime's session.

    A model that tinyconv cannot run is refused here. One with dynamic sizes is compiled by its
    first `run`, for the sizes of that call, and then takes any. A later process finds the program
    in the cache by the model's content.
    """

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **ignored: Any,  # ONNX Runtime's further keywords steer its own optimiser.
    ) -> None:
        self._source = path_or_bytes
        self._sess_options = sess_options
        self.set_providers(providers, provider_options)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Loads the model for the first provider that tinyconv has here, or else for the CPU."""
        provider = _chosen_provider(providers, provider_options)
        threads = max(getattr(self._sess_options, "intra_op_num_threads", 0) or 0, 0) or None
        options = Options(target="cuda" if provider == CUDA_PROVIDER else "cpu", threads=threads)
        self._model = OnnxModel(self._source, options)
        self._providers = list(dict.fromkeys([provider, CPU_PROVIDER]))
        description = self._model.description
        self._input_names = [each["name"] for each in description["inputs"]]
        self._scalars = [n for n, each in enumerate(description["inputs"]) if not each["shape"]]
        self._output_places = {each["name"]: n for n, each in enumerate(description["outputs"])}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Array]:
        """Returns the named outputs, or all of them for None, from inputs by name."""
        places = [self._output_place(name) for name in output_names or ()]
        if not isinstance(input_feed, Mapping):
            raise InputError(f"input_feed is {type(input_feed).__name__}; give a dict of arrays")
        try:
            inputs = [input_feed[name] for name in self._input_names]
        except KeyError:
            self._refuse_feed(input_feed)
        if len(input_feed) > len(inputs):
            self._refuse_feed(input_feed)
        for place in self._scalars:  # ONNX Runtime takes a vector of one element for a scalar.
            if np.shape(inputs[place]) == (1,):
                inputs[place] = inputs[place][0]
        program = self._model.program or self._model.compile_for(inputs)
        results = program.run_in_order(inputs, program.next_key())
        return [results[place] for place in places] if places else results

    def _output_place(self, name: str) -> int:
        if name not in self._output_places:
            raise InputError(f"got {name!r}, but the outputs are {_listed(self._output_places)}")
        return self._output_places[name]

    def _refuse_feed(self, feed: Mapping[str, Any]) -> NoReturn:
        expected = f"the inputs are {_listed(self._input_names)}"
        constants = [each.name for each in self.get_overridable_initializers()]
        for name in feed:
            if name in constants:
                raise UnsupportedError(
                    f"{name!r} has an initializer, which a session cannot override; "
                    "use tc.from_onnx, and name it in inputs="
                )
            if name not in self._input_names:
                raise InputError(f"got {name!r}, but {expected}")
        missing = [name for name in self._input_names if name not in feed]
        raise InputError(f"input {missing[0]!r} is missing; {expected}")

    @property
    def program(self) -> Program | None:
        """The program that runs the model, for the tools. It is None until it has been compiled."""
        return self._model.program

    def _arguments(self, key: str) -> list[NodeArg]:
        declared = self._model.description[key]
        return [NodeArg(each["name"], each["type"], list(each["shape"])) for each in declared]

    def get_inputs(self) -> list[NodeArg]:
        return self._arguments("inputs")

    def get_outputs(self) -> list[NodeArg]:
        return self._arguments("outputs")

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._arguments("overridable_initializers")

    def get_modelmeta(self) -> ModelMetadata:
        meta = ModelMetadata(**self._model.description["meta"])
        return meta._replace(custom_metadata_map=dict(meta.custom_metadata_map))

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {provider: {} for provider in self._providers}

    def get_session_options(self) -> Any:
        return self._sess_options

    def disable_fallback(self) -> None:
        """Does nothing, since a session never falls back to another provider."""

    def io_binding(self) -> NoReturn:
        raise UnsupportedError("a session has no io_binding; use run, or a program's `out=`")


def _listed(names: Any) -> str:
    return ", ".join(map(repr, names)) or "none"


def _chosen_provider(providers: Any, provider_options: Any) -> str:
    """Returns the first provider that tinyconv has on this machine. Each may come with options."""
    entries = [providers] if isinstance(providers, str) else list(providers or ())
    if provider_options and len(provider_options) != len(entries):
        raise GraphError("providers and provider_options must have the same length")
    for place, entry in enumerate(entries):
        own_options = provider_options[place] if provider_options else {}
        name, options = (entry, own_options) if isinstance(entry, str) else entry
        if name == CPU_PROVIDER:
            break
        if name == CUDA_PROVIDER and _has_gpu():
            if int((options or {}).get("device_id", 0)):
                raise UnsupportedError(
                    "a session runs on torch's current GPU; in the place of device_id, "
                    "use torch.cuda.set_device or CUDA_VISIBLE_DEVICES"
                )
            return CUDA_PROVIDER
    return CPU_PROVIDER


def _has_gpu() -> bool:
    """Tells whether torch can use a GPU. It spares a machine with no driver the import of torch."""
    try:
        ctypes.CDLL("libcuda.so.1")
        import torch
    except (OSError, ImportError):
        return False
    return torch.cuda.is_available()
