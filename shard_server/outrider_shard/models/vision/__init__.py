"""Vision towers, a file per architecture: from an image's pixels to its tokens' embeddings."""
