"""Ranking quality on LoCoMo: given a question, find the turns of a long conversation that are its evidence.

- `conversations` loads the data set.
- `entity_graph`, `embeddings`, `signals` and `candidates` build one request per question, without using labels.
- `labels` adds simulated feedback.
- `baselines` and `boosted_trees` are the scorers that pathrank is compared with.
- `results` computes the metrics.
"""
