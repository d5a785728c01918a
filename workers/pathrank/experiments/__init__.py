"""Measures models on live traffic, by joining shadow records, rankings and feedback in Redis.

`records` converts each message to a field of its request's row, and `join` writes those fields. `ratings` resolves the
feedback in a row, and `sessions` derives from it the outcome of the request and the counters of its session. `counters`
names the counters, `aggregates` turns them into metrics, and `rank_changes` samples examples for the dashboard.
`estimates` adds confidence intervals, and `derived_feedback` converts resolved ratings to path feedback.

For an agent's export, `export` decodes its rows, `agent_export` adds them to its profile, and `agent_records` selects
its Kafka records, without those that `forget_times` shows to be erased.
"""
