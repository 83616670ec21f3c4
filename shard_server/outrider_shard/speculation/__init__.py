"""Speculative decoding: proposing draft tokens, and verifying them in one pass."""
