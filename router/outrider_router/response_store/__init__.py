"""Stored responses of /v1/responses: an SQLite database, and how each process reaches it."""
