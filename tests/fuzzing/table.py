"""Lists the fuzzers' routes, with the share of each one's cases that must really run."""

from collections.abc import Callable
from dataclasses import dataclass

from tests.fuzzing.control import CONTROL_ROUTES, EMPTY, Control
from tests.fuzzing.control_modules import CONTROL_MODULE_ROUTES, draw_control
from tests.fuzzing.dtypes import DTYPE_ROUTES, Mixed
from tests.fuzzing.gradients import CONTROL_GRADIENT_ROUTES, GRADIENT_ROUTES, DifferentiableControl
from tests.fuzzing.hostile import HOSTILE_ROUTES, LEAST_WINOGRAD, WINOGRAD
from tests.fuzzing.modules import draw
from tests.fuzzing.quantized import QUANTIZED_ROUTES
from tests.fuzzing.recurrent import RECURRENT_ROUTES
from tests.fuzzing.repeats import REPEAT_ROUTES
from tests.fuzzing.routes import ROUTES
from tests.fuzzing.routines import ROUTINE_ROUTES
from tests.fuzzing.schedules import SCHEDULE_ROUTES
from tests.fuzzing.script_modules import SCRIPT_ROUTES, draw_script
from tests.fuzzing.sequences import SEQUENCE_ROUTES, draw_program
from tests.fuzzing.signals import draw_signal
from tests.fuzzing.sizes import CUDA_ROUTES, SIZE_ROUTES
from tests.fuzzing.state import STATE_ROUTES, draw_state
from tests.fuzzing.tally import Demand, observe


@dataclass(frozen=True)
class Route:
    """A check takes the module of a seed, raises if anything is wrong, and names the outcome."""

    check: Callable
    describe: Callable  # gives the text of a seed's program, for a failure
    demand: Demand

    def run(self, seed):
        return observe(self.check, draw(seed))


def _routes(checks, describe="seed {}".format):
    return {
        name: Route(check, describe, Demand(LEAST_SHARES.get(name, 1)))
        for name, check in checks.items()
    }


def _hostile(name, check):
    return Route(
        check, check.draw, Demand() if "cuda" in name else Demand(1, WINOGRAD, LEAST_WINOGRAD)
    )


# These routes draw some programs that torch or tinyconv may refuse. The others must run them all.
LEAST_SHARES = {
    "torch.compile": 0.8,
    "from_torch": 0.7,
    "control module": 0.7,
    "control dynamo": 0.5,
    "onnx": 0.55,
    "dynamic module": 0.6,
    "dynamic sizes": 0.9,
    "dynamic onnx": 0.6,
    "dynamic cuda": 0.9,
    "stream": 0.6,
    "stream cuda": 0.6,
    "dtypes onnx": 0.5,
    "dtypes dynamo": 0.9,
    "int8": 0.9,
    "int8 cuda": 0.9,
    "quantize": 0.7,
    "bfloat16": 0.8,
    "grad module": 0.45,
    "cuda grad module": 0.45,
    "training": 0.6,
    "training script": 0.5,
    "training autocast": 0.5,
    "inference sequence": 0.8,
    "training sequence": 0.6,
    "state": 0.6,
    "schedule": 0.75,
    "schedule cuda": 0.6,
    "planned schedule": 0.75,
    "planned schedule cuda": 0.6,
}
TABLE = {
    **_routes(ROUTES, draw),
    **_routes(CONTROL_MODULE_ROUTES, draw_control),
    **_routes(SIZE_ROUTES | CUDA_ROUTES, draw_signal),
    **_routes({"dynamic module": SIZE_ROUTES["dynamic module"]}, draw),
    **_routes(DTYPE_ROUTES, Mixed),
    **_routes(QUANTIZED_ROUTES),
    **_routes(RECURRENT_ROUTES),
    **_routes(REPEAT_ROUTES),
    **_routes(ROUTINE_ROUTES),
    **_routes(GRADIENT_ROUTES, draw),
    **_routes({name: check for name, check in GRADIENT_ROUTES.items() if "layer" in name}),
    **_routes(CONTROL_GRADIENT_ROUTES, DifferentiableControl),
    **_routes(SEQUENCE_ROUTES, draw_program),
    **_routes(SCRIPT_ROUTES, draw_script),
    **_routes(SCHEDULE_ROUTES),
    **_routes(STATE_ROUTES, draw_state),
    **{
        name: Route(check, Control, Demand(1, EMPTY, 0.3)) for name, check in CONTROL_ROUTES.items()
    },
    **{name: _hostile(name, check) for name, check in HOSTILE_ROUTES.items()},
}
