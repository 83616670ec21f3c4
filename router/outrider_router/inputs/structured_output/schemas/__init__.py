"""Rewrites JSON Schemas into the subset that llguidance enforces."""
