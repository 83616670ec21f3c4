"""What the benchmark scripts share: the client, the workloads, and starting servers."""
