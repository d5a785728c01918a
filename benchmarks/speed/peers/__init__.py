"""The baseline implementations that the speed benchmark compares pathrank with.

- Ingest: `bare_loop`, `on_faust`, `on_faust_take`, `on_faststream` and `on_quix`. They share `job` and `batch_writers`.
- Round trip: `echo`.
- HTTP: `on_fastapi`, which uses `plain_ranker` and `boosted_trees`.
- Scoring: `plain_ranker`, which uses `plain_request`, `plain_model` and `textbook_scan`.

The ingest, round-trip and HTTP peers are programs that read the same `PATHRANK_*` variables as a pathrank worker.
"""
