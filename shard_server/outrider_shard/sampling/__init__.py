"""From logits to tokens. Each sampling feature is a `LogitsProcessor`."""
