"""Question answering on MetaQA's film graph, by paths of up to three hops from the question's entity.

`dataset` reads the files, and `walks` finds the candidate paths. `benchmarks.closed_loop` uses both too.
"""
