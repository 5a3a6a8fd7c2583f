"""Conversations, the same on every API: templates, truncation and tool calls."""
