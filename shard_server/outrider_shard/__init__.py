"""The shard server: holds one slice of the model and runs the steps that the router sends."""
