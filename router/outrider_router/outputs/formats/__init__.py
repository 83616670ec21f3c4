"""How model families mark reasoning and write tool calls, as data."""
