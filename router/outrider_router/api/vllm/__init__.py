"""vLLM's /score and /classify."""
