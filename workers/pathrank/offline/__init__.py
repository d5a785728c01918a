"""Ranking in the caller's process, without Kafka or Redis. Applications import `rank` and `Ranker` from `pathrank`.

`ranker` keeps the agents' history in memory and calls the ranking pipeline. `agent_filter` selects the history of
some agents, and `model` produces shadow records.
"""
