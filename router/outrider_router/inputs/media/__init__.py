"""Multimodal input: from a request's media URLs to prompt tokens, and to tensors on the shards."""
