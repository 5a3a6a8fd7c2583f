"""OpenAI's routes: completions, chat completions, Responses and models."""
