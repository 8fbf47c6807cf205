"""Where chunks outlive an engine: the tier interface, the chunk format, and the tiers."""
