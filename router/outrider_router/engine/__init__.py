"""`AsyncEngine`: from a request to its output, over replicas and their step loops. No HTTP."""
