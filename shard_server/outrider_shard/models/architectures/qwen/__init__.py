"""The Qwen family."""
