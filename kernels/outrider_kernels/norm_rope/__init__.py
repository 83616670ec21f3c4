"""Norms, activations and RoPE."""
