"""Feature extraction: `edges` for each hop, `query` for each request, and `context` for each path.

`signals`, `coverage` and `patterns` compute blocks of the context, and `encoding` assembles the model inputs.
"""
