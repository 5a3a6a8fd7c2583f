"""The public APIs: thin translations onto one request type and one stream of events."""
