"""The gRPC contract between router and shards: the stubs that `make proto` generates."""
