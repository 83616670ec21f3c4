"""The router: HTTP, text and scheduling. It runs without torch."""
