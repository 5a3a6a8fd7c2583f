"""Accounts for what the shards keep of each sequence, and for the prefixes that are shared."""
