"""The device that a shard computes on, its host, and the other ranks."""
