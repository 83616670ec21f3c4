"""The native architectures: a file each, in a folder if its family has several.

`models/registry.py` finds them.
"""
