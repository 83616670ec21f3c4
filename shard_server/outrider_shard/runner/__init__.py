"""The model runner, which executes steps, and its warm-up."""
