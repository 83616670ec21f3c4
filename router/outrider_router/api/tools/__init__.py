"""What the dialects share about tools: their names and number, and custom tools."""
