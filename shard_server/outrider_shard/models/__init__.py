"""Model families, and the one decoder that they describe."""
