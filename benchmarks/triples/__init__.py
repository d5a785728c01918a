"""Link prediction on a set of triples, such as UMLS: given a head and a relation, rank the tails.

`graph` loads the triples, `queries` converts them to requests, `pattern_counts` is the baseline, and `metrics`
computes filtered MRR.
"""
