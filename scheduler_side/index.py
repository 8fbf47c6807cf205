"""The prefix index: which chunk is in which slot of the CPU pool.

Every slot is free or belongs to one entry. An entry is served only once it is ready, and its
slot is reused only when no transfer pins it, even if the entry has been forgotten by then.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from kvferry.connectors.interface import Observer
from kvferry.scheduler_side.policy import Policy


@dataclass(slots=True, eq=False)
class Entry:
    key: bytes
    slot: int
    last_user: str
    ready: bool = False
    pins: int = 1


class Index:
    def __init__(self, policy: Policy, observer: Observer | None = None) -> None:
        self._policy, self._observer = policy, observer
        self._entries: dict[bytes, Entry] = {}
        self._free_slots: list[int] = []
        self.num_slots = 0
        self.num_evictions = 0
        self.get = self._entries.get

    def add_slots(self, num_slots: int) -> None:
        self._free_slots += reversed(range(self.num_slots, self.num_slots + num_slots))
        self.num_slots += num_slots

    @property
    def num_used_slots(self) -> int:
        return self.num_slots - len(self._free_slots)

    def touch(self, keys: Sequence[bytes], user: str) -> None:
        """Notes that a request uses these keys, given in prompt order, if they are cached."""
        entries = [entry for entry in map(self.get, keys) if entry]
        for entry in entries:
            entry.last_user = user
        self._policy.touch([entry.key for entry in entries])

    def reserve(self, key: bytes, user: str) -> Entry | None:
        """Returns a pinned entry to fill, if there is room. The caller then touches its key."""
        assert key not in self._entries
        if not self._free_slots and not self._evict_for(user):
            return None
        entry = self._entries[key] = Entry(key, self._free_slots.pop(), user)
        return entry

    def _evict_for(self, user: str) -> bool:
        for key in self._policy.victims():
            entry = self._entries[key]
            # A prompt that is larger than the pool keeps its head rather than its tail.
            if not entry.pins and entry.last_user != user:
                self.forget(entry)
                self.num_evictions += 1
                return True
        return False

    def publish(self, entry: Entry) -> None:
        if not entry.ready and self._observer and self.get(entry.key) is entry:
            self._observer.stored(entry.key)
        entry.ready = True

    def pin(self, entry: Entry) -> None:
        entry.pins += 1

    def unpin(self, entry: Entry) -> None:
        assert entry.pins > 0
        entry.pins -= 1
        if not entry.pins and self.get(entry.key) is not entry:
            self._free_slots.append(entry.slot)

    def forget(self, entry: Entry) -> None:
        if self.get(entry.key) is entry:
            del self._entries[entry.key]
            self._policy.remove(entry.key)
            if self._observer:
                self._observer.removed(entry.key)
            if not entry.pins:
                self._free_slots.append(entry.slot)

    def clear(self, *, keep_unready: bool = False) -> None:
        for entry in list(self._entries.values()):
            if entry.ready or not keep_unready:
                self.forget(entry)

    def assert_idle(self) -> None:
        """With no transfer in flight, every slot is free or holds a chunk that can be served."""
        assert all(entry.ready and not entry.pins for entry in self._entries.values())
        slots = self._free_slots + [entry.slot for entry in self._entries.values()]
        assert sorted(slots) == list(range(self.num_slots))
        assert set(self._policy.victims()) == self._entries.keys()
