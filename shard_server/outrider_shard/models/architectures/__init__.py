"""The native architectures, a file each. `models/registry.py` finds them."""
