"""What all of Outrider's processes share: config, logging, tracing, TLS and supervision."""

__version__ = "0.1.0"
