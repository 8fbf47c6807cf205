"""Estimates how much of a tier is this engine's, since others may be filling it too."""


class Share:
    """In a full tier every write evicts, so evictions beyond its own writes are others' doing."""

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._last_evictions: int | None = None
        self._written = self._evicted = 0.0

    def note_writes(self, num_chunks: int) -> None:
        if self._evicted:
            self._written += num_chunks

    def num_slots(self, num_evictions: int) -> int:
        """Takes the tier's count of evicted chunks. Returns 0 until the tier has filled."""
        last, self._last_evictions = self._last_evictions, num_evictions
        if last is not None and num_evictions > last:
            fading = 0.5 ** ((num_evictions - last) / max(1, self._num_slots))
            self._evicted = self._evicted * fading + num_evictions - last
            self._written *= fading
        if not self._written:
            return 0
        # Rounded, so that the policy is asked about few different capacities.
        return self._num_slots // max(1, round(self._evicted / self._written))
