"""What lets more of transformers' models run with the tokens of many requests in one batch."""
