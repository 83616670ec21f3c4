"""Stubs generated from generate.proto by `make proto`."""
