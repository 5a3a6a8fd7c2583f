"""What the TGI and OpenAI routes share: the application, its gate, errors and streams."""
