"""Video files: their frames, and how each family of models takes them."""
