"""Fits a conversation and its tools to what a chat template takes."""
