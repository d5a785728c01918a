"""Explains a request from its records in the topics, so that Redis needs no copy of them.

`service` bounds the searches and applies `forget` events. `lookup` finds the records with `topic_search`, and
`explanation`, `feedback` and `filtered_nodes` build the response.
"""
