"""Multi-hop retrieval on MuSiQue: given a question, find the passages that together answer it.

- `convert` and `dataset` write and read the input files.
- `corpus` indexes the passages, with `terms`, `entities` and `encoder`.
- `matching`, `starts`, `beam_search` and `requests` build one request per question, without using labels.
- `rankers`, `pagerank` and `cross_encoder` rank a `retrieval`.
- `evaluation` computes the metrics.
"""
