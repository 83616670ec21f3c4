"""The rerank API of Cohere, which Jina and vLLM extend."""
