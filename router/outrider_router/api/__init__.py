"""The HTTP dialects: thin translations to and from `Query` and `Generation`."""
