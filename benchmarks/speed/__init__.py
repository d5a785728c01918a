"""Compares the speed of pathrank with that of the baseline implementations in `peers`, in a single run.

The sections of the benchmark are `ingest`, `scoring`, `round_trip`, `shadow_cost`, `model_latency` and `http_api`.
`in_process` runs pathrank's ranking steps without Kafka or Redis, and `load_cost` measures the CPU time of a load.
"""
