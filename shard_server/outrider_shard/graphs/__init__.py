"""Graphs: a whole forward pass for the price of one launch."""
