"""Flags and environment variables that every command takes."""
