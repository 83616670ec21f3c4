"""Chat in a model's own format: its template, its thinking and its tool calls."""
