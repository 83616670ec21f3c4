"""Multimodal input: from a request's image URLs to prompt tokens, and to pixels on the shards."""
