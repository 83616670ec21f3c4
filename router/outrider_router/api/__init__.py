"""The HTTP dialects: thin translations to and from `GenerateRequest` and `CompletionOutput`."""
