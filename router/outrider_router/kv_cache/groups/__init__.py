"""A manager for each kind of cache group: full attention, sliding window and recurrent state."""
