"""The routes of text-embeddings-inference (TEI), and what the Hub's client posts to `/`."""
