"""The request of the Responses API: its fields, input items and tools, and what is refused."""
