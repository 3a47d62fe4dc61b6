"""The HTTP API: OpenAI's routes for chat and text, on one engine."""
