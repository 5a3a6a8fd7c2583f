"""OpenAI's Responses API. Nothing is stored, so each request holds its whole conversation."""
