"""Encoder-decoders: the encoder runs once for a request, and the decoder attends to it."""
