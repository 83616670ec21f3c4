"""Audio towers: they turn a clip in a chat into features for a decoder."""
