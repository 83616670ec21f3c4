"""The scheduler: which requests run in which step. Synchronous, with no I/O."""
