"""The HTTP server, which offers models through OpenAI's, Anthropic's and Ollama's APIs."""
