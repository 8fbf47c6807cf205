"""The tier for Redis and Valkey, standalone or Cluster."""
