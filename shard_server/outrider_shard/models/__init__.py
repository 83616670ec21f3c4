"""Models: the registry, the base of the native ones, vision towers and the transformers tiers."""
