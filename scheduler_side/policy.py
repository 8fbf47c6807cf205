"""Eviction policies. A policy orders keys; it knows nothing of slots or bytes."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterator, Sequence


class Policy(ABC):
    @abstractmethod
    def touch(self, keys: Sequence[bytes]) -> None:
        """One request used these cached chunks, given in prompt order. Some may be new."""

    @abstractmethod
    def remove(self, key: bytes) -> None:
        """The chunk has left the cache."""

    @abstractmethod
    def victims(self) -> Iterator[bytes]:
        """Yields the cached keys, least valuable first. Valid until the next other call."""


class LRU(Policy):
    """Least recently used. A prefix's tail goes before its head, without which it is useless."""

    def __init__(self) -> None:
        self._order: OrderedDict[bytes, None] = OrderedDict()

    def touch(self, keys: Sequence[bytes]) -> None:
        for key in reversed(keys):
            self._order[key] = None
            self._order.move_to_end(key)

    def remove(self, key: bytes) -> None:
        self._order.pop(key, None)

    def victims(self) -> Iterator[bytes]:
        return iter(self._order)
