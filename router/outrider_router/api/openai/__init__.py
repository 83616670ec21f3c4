"""OpenAI's dialect, with vLLM's extensions."""
