"""The Python client for a Shoal server."""
