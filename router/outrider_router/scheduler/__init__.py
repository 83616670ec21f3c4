"""Which requests run in which step, on which pages. Synchronous, with no I/O."""
