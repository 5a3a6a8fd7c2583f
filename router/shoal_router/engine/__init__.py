"""Takes a request from validation to its last token, and recovers when the shards fail."""
