"""One step, from the router's message to the response."""
