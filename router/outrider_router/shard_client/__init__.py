"""Finding shards, warming them up, and calling them over gRPC."""
