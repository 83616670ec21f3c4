"""The shard's flags."""
