"""The KV cache manager: which pages hold which tokens, prefix caching and offload. No I/O."""
