"""What makes a model an embedder or a classifier: its task, and the steps after its layers."""
