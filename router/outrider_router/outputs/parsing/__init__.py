"""The parts of the chat parser.

Each reader is a generator that yields when it needs more text, so that it reads like a parser of
whole texts, and gives the same result however the text is split.
"""
