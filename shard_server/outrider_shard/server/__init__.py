"""The shard process: its gRPC service, watchdog, spans and profiler."""
