"""Mamba, and the hybrids of attention with Mamba layers or short convolutions."""
