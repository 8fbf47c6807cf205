"""One rank's state for a load or a store in flight, shared by the threads that work on it."""

from dataclasses import dataclass, field

from kvferry.connectors.messages import Load, Store
from kvferry.worker_side.countdown import Countdown


@dataclass(eq=False)
class LoadJob:
    load: Load
    after: object
    """The compute event that every write to the blocks waits for."""
    filling: Countdown
    unread: dict[int, int] = field(default_factory=dict)
    """For each batch that a tier has yet to deliver, that tier."""
    delivered: dict[int | None, float] = field(default_factory=dict)
    """When each source last delivered."""
    read_s: list[tuple[int, float]] = field(default_factory=list)
    """For each batch: its tier, and how long it took to read and check."""


@dataclass(eq=False)
class StoreJob:
    store: Store
    after: object
    started: float
    copying: Countdown
    """Guards the device blocks."""
    writing: Countdown
    """Guards the slots."""
    unwritten: set[tuple[int, bytes]] = field(default_factory=set)
    """Tier and key. What is left at the end has been dropped."""
    written: list[tuple[int, int, float]] = field(default_factory=list)
    """For each chunk that a tier took: the tier, the bytes, and the time."""
