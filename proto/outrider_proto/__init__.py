"""What the components share: the stubs that `make proto` generates, and `process`."""
