"""What a shard does before it serves: checks, timings, and sizing the KV cache."""
