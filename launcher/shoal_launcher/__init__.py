"""The commands, their settings, and the supervisor of the router and shards."""
