"""Simulated users against pathrank's own serving, path memory, training, gates and rollouts, in one process.

`users` rate what they are shown. `metaqa`, `locomo` and `movielens` turn a data set into a `workload`. `deployment`
stands for the workers, and `simulation` drives the traffic and measures the true quality of what was served.
"""
