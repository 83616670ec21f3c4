"""DeepSeek's models, and those of others that share their architecture."""
