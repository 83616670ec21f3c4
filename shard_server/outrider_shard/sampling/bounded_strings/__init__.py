"""Masks inside a JSON string that has a `maxLength`, without a walk through the vocabulary."""
