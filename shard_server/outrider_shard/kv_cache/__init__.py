"""The KV cache's memory: specs, sizing, the pool, and offload to the host."""
