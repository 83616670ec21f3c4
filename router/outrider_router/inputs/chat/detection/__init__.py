"""Chooses how a model writes tool calls and reasoning: its tool and reasoning parsers."""
