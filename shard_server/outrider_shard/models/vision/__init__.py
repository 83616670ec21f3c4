"""Images: from pixels to features, and from there into the decoder's tokens."""
