"""The scheduler half: index, eviction, planning and the ledger. No torch, no I/O."""
