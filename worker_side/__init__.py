"""The worker half: KV layout, streams, the page-locked pool and the transfer pipeline."""
