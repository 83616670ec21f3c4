"""What an operator sees: spans, metrics, and a log line for each request."""
