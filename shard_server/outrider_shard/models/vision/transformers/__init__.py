"""Any other vision tower, as transformers has it, in front of a native language model."""
