"""For structured output: rewrites JSON Schemas into the subset that llguidance enforces."""
