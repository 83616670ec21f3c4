"""The transformers backend: runs a model that is not native with transformers' modelling code."""
