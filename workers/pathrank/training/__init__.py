"""Training from the topics: `history` reads and joins past traffic, and `job` trains a model on it.

For the train worker, `new_feedback` counts what arrived since a training, and `child_process` runs `job` in `__main__`.
"""
