"""The usual markers of reasoning."""

THINK_START, THINK_END = "<think>", "</think>"
