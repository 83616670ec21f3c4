"""Chat in a model's own format: the chat template, and grammars for reasoning and tool calls."""
