"""Mixture-of-experts kernels. A pair is a token and one of its experts."""
