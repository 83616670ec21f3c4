"""Puts a router together, and runs its HTTP server and API workers."""
