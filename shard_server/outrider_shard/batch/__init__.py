"""The state of the running batch, and a step's output."""
