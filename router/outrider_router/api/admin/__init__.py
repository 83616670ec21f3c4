"""Routes that describe or change the server."""
