"""What the routes for embeddings, scores and classes share, in every dialect."""
