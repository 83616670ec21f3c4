"""The router's flags."""
