"""Custom tools, whose input is free text. The model sees a function with one string, `input`."""
