"""Grammars for structured output: writing them for llguidance, and checking them."""
