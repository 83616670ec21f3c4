"""What the components share: the stubs that `make proto` generates, and `process`."""

PROTOCOL_VERSION = 2  # as in `InfoResponse`
