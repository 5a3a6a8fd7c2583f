"""The router: validates, schedules and streams requests, and drives the shards."""
