"""The router: HTTP, text and scheduling. It runs without torch."""

__version__ = "0.1.0"
