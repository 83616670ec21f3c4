"""What all of Outrider's processes share: config, logging, tracing, TLS and supervision."""
