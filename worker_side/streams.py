"""All that differs between CUDA and the CPU: streams, events and page-locking."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress

import torch
from typing_extensions import override


class Stream(ABC):
    """An ordered queue of device work, used by the one thread that made it."""

    @abstractmethod
    def wait(self, event: object) -> None:
        """Holds later work back until the event has happened. The caller does not wait."""

    @abstractmethod
    def run(self, work: Callable[[], object]) -> None:
        """Enqueues the torch calls in `work`. They may take effect at any later time."""

    @abstractmethod
    def synchronize(self) -> None:
        """Sleeps until this stream's work is done. Other streams are not waited for."""


class Device(ABC):
    torch_device: torch.device
    is_host: bool
    """Whether blocks can be gathered straight into host memory."""

    @abstractmethod
    def record_compute(self) -> object:
        """Returns an event that happens once the engine's work, as enqueued so far, is done."""

    @abstractmethod
    def new_stream(self) -> Stream: ...

    @abstractmethod
    def page_lock(self, memory: torch.Tensor) -> None:
        """Raises RuntimeError if it cannot, and leaves the device usable."""

    @abstractmethod
    def page_unlock(self, memory: torch.Tensor) -> None: ...


class CudaStream(Stream):
    def __init__(self, device: torch.device) -> None:
        # Both settings belong to the calling thread. Without the first, it would open GPU 0.
        torch.cuda.set_device(device)
        # High priority lets the short gather kernels in between the model's long ones.
        self._stream = torch.cuda.Stream(device, priority=-1)
        torch.cuda.set_stream(self._stream)
        self._done = torch.cuda.Event(blocking=True)  # Sleep, rather than spin on a core.

    @override
    def wait(self, event: object) -> None:
        assert isinstance(event, torch.cuda.Event)
        self._stream.wait_event(event)

    @override
    def run(self, work: Callable[[], object]) -> None:
        work()

    @override
    def synchronize(self) -> None:
        self._done.record(self._stream)
        self._done.synchronize()


class CudaDevice(Device):
    is_host = False

    def __init__(self, torch_device: torch.device) -> None:
        self.torch_device = torch_device

    @override
    def record_compute(self) -> object:
        return torch.cuda.current_stream(self.torch_device).record_event()

    @override
    def new_stream(self) -> Stream:
        return CudaStream(self.torch_device)

    @override
    def page_lock(self, memory: torch.Tensor) -> None:
        # torch's own page-locked allocator would round the size up to a power of two.
        self._check(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))

    @override
    def page_unlock(self, memory: torch.Tensor) -> None:
        self._check(torch.cuda.cudart().cudaHostUnregister(memory.data_ptr()))

    def _check(self, status: int) -> None:
        if int(status):
            # CUDA keeps the error for the next kernel launch to find. Let that launch be ours.
            with suppress(RuntimeError):
                torch.ones(1, device=self.torch_device)
            torch.cuda.check_error(int(status))


class CpuDevice(Device, Stream):
    """CPU work is done when its call returns, so there is never anything to wait for."""

    torch_device = torch.device("cpu")
    is_host = True

    @override
    def run(self, work: Callable[[], object]) -> None:
        work()

    @override
    def new_stream(self) -> Stream:
        return self

    def _nothing(self, *_: object) -> None:
        pass

    record_compute = wait = synchronize = page_lock = page_unlock = _nothing  # type: ignore[assignment]


def device_of(tensor: torch.Tensor) -> Device:
    if tensor.device.type == "cuda":
        return CudaDevice(tensor.device)
    if tensor.device.type == "cpu":
        return CpuDevice()
    raise ValueError(f"kvferry supports KV caches on CUDA devices and CPUs, not {tensor.device}.")
