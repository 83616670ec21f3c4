"""Tensor parallel and pipeline parallel execution: ranks, process groups and collectives.

Data parallel replicas share no process group. The router's `ReplicaPool` balances among them.
"""
