"""The child process in which models run, so that a model that crashes or hangs cannot stop rankings.

- `supervisor`: the parent's side, which tracks the loaded models
- `__main__`: the child's side, which loads and runs the models
"""
