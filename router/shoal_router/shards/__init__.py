"""The connections to the shards, driven as one."""
