"""The memory of a call on a GPU, and the walkers that queue its steps on that memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch

from tinyconv.codegen.cuda import Launch
from tinyconv.ir.arrays import to_array
from tinyconv.ir.dtypes import HALVES
from tinyconv.ir.evaluate import Array
from tinyconv.ir.module import Slot
from tinyconv.runtime.backend import KernelWatcher
from tinyconv.runtime.cuda.steps import ConcreteCall, StepWalker
from tinyconv.runtime.cuda.timing import time_on_device
from tinyconv.runtime.status import check_status


@dataclass
class DeviceWorkspace:
    """The memory for one call's sizes, and perhaps a CUDA graph of the launches on that memory."""

    call: ConcreteCall
    tensors: dict[str, torch.Tensor]  # by slot; those of the heap come only with the last step
    status: torch.Tensor  # the word in which kernels report an error; empty if none can
    blocks: dict[int, torch.Tensor] = field(default_factory=dict)  # the heap, as bytes
    replay: Callable[[], None] | None = None  # of the graph

    def check_status(self) -> None:
        """Raises the error that a kernel has reported. If any can, this waits for the device."""
        if self.status.numel() and (status := int(self.status.item())):
            self.status.zero_()
            check_status(self.call.module, status)


def stored_dtype(slot: Slot) -> torch.dtype:
    """Returns the dtype of a slot's tensor, which is int16 for values narrowed to 16 bits."""
    is_narrow = slot.buffer.storage in HALVES
    return torch.int16 if is_narrow else getattr(torch, slot.buffer.dtype)


def slot_view(memory: torch.Tensor, slot: Slot) -> torch.Tensor:
    """Returns a slot's tensor as a view of the bytes of its space, or of its block."""
    start = slot.position if slot.block is None else 0
    return (
        memory[start : start + slot.buffer.bytes].view(stored_dtype(slot)).view(slot.buffer.shape)
    )


class DeviceWalker(StepWalker):
    """Queues a call's steps on the current stream. `start` launches a kernel on some tensors."""

    def __init__(
        self,
        workspace: DeviceWorkspace,
        start: Callable[[Launch, list[torch.Tensor], bool], None],
        checked: bool = False,
        watch: KernelWatcher | None = None,
    ) -> None:
        super().__init__(workspace.call, checked, watch)
        self.capacities = {number: len(block) for number, block in workspace.blocks.items()}
        self._workspace = workspace
        self._start = start
        self._may_overlap = True  # Only a kernel can let the next one start early.

    def run(self) -> None:
        super().run()
        self._workspace.tensors |= {name: self._tensor(name) for name in self.module.argument_names}

    def _new_bytes(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._workspace.status.device)

    def _bytes(self, name: str) -> torch.Tensor:
        """Returns the bytes of a slot, or of all its block."""
        if (block := self.module.slots[name].block) is not None:
            blocks = self._workspace.blocks
            return blocks[block] if block in blocks else self._new_bytes(0)
        tensor = self._workspace.tensors[name]
        return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)

    def _tensor(self, name: str) -> torch.Tensor:
        if self.module.slots[name].block is None:
            return self._workspace.tensors[name]
        return slot_view(self._bytes(name), self.slot(name))

    def launch(self, launch: Launch) -> None:
        tensors = list(map(self._tensor, launch.arguments))
        if self._workspace.status.numel():
            tensors.append(self._workspace.status)
        self._start(launch, tensors, self._may_overlap)
        self._may_overlap = True

    def copy(self, target: str, source: str, size: int, to: int, start: int) -> None:
        self._bytes(target)[to : to + size].copy_(self._bytes(source)[start : start + size])
        self._may_overlap = False

    def poison(self, name: str) -> None:
        self._bytes(name)[: self.slot(name).buffer.bytes].fill_(0xFF)
        self._may_overlap = False

    def grow(self, block: int, size: int, kept: int) -> None:
        # torch hands out the old memory again only to later work on the same stream.
        larger = self._new_bytes(size)
        if kept:
            larger[:kept].copy_(self._workspace.blocks[block][:kept])
            self._may_overlap = False
        self._workspace.blocks[block] = larger

    def fetch(self, name: str) -> Array:
        self._workspace.check_status()
        return to_array(self._tensor(name).to("cpu", copy=True))


class DryRun(StepWalker):
    """Finds whether a call queues any work, since torch warns of an empty graph."""

    has_work = False

    def launch(self, launch: Launch) -> None:
        self.has_work = True

    def copy(self, target: str, source: str, size: int, to: int, start: int) -> None:
        self.has_work = True


class TimingWalker(DeviceWalker):
    """Adds up in `seconds` what the device takes for each of the module's calls."""

    seconds: list[float]

    def run(self) -> None:
        self.seconds = [0.0 for _ in self.module.calls]
        super().run()

    def call(self, number: int) -> None:
        self.seconds[number] += time_on_device([partial(super().call, number)])[0]
