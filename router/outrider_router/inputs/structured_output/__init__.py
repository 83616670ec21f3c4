"""Structured output (guided decoding): builds grammars for llguidance, and test-compiles them."""
