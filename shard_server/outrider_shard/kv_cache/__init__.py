"""The KV cache's memory: sizing, the pool, and offload to the host."""
