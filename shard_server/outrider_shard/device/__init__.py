"""Choosing a device and a dtype, and measuring its memory and threads."""
