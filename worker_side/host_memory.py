"""Page-locked host memory, cut into equal slots.

The mapping has no name in any file system, so it goes with the process however that ends.
"""

import mmap
from contextlib import suppress

import torch

from kvferry.tiers.interface import aligned
from kvferry.worker_side.streams import Device

# Drivers refuse very large registrations. One copy cannot span two, so pieces hold whole slots.
_PIECE_BYTES = 1 << 30


class HostMemory:
    def __init__(self, device: Device, num_slots: int, slot_bytes: int, fd: int = -1) -> None:
        """Maps `fd` if one is given, to share the memory with other processes."""
        self._device = device
        self._locked: list[torch.Tensor] = []
        self.num_slots = num_slots
        self.slot_bytes = aligned(slot_bytes)
        self._bytes = torch.empty(0, dtype=torch.uint8)
        if not (num_bytes := num_slots * self.slot_bytes):
            return
        try:
            mapping = mmap.mmap(fd, num_bytes, mmap.MAP_PRIVATE if fd < 0 else mmap.MAP_SHARED)
            for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTDUMP, mmap.MADV_DONTFORK):
                with suppress(OSError):  # Sandboxed kernels lack some of these.
                    mapping.madvise(advice)
            self._bytes = torch.frombuffer(mapping, dtype=torch.uint8)
            for piece in self._bytes.split(
                max(1, _PIECE_BYTES // self.slot_bytes) * self.slot_bytes
            ):
                piece[:: mmap.PAGESIZE] = 0  # Take the page faults now, not under a request.
                device.page_lock(piece)
                self._locked.append(piece)
        except (OSError, RuntimeError) as error:
            self.close()
            raise MemoryError(
                f"kvferry could not page-lock {num_bytes:,} bytes of host memory ({error}). "
                "Lower cpu_size, or raise the process's memory and locked-memory limits."
            ) from error

    def slot(self, number: int) -> torch.Tensor:
        if not 0 <= number < self.num_slots:
            raise IndexError(f"Slot {number} is not among this rank's {self.num_slots}.")
        return self._bytes[number * self.slot_bytes : (number + 1) * self.slot_bytes]

    def close(self) -> None:
        """No device copy may be in flight. The pages are unmapped when their last view goes."""
        while self._locked:
            self._device.page_unlock(self._locked.pop())
        self._bytes = torch.empty(0, dtype=torch.uint8)
        self.num_slots = 0
