"""The tiers in which transformers' own code runs the model."""
