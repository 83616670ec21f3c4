"""Images: from a request's links to prompt tokens, and to pixels on the shards."""
