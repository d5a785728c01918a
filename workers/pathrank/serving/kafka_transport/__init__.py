"""The use of the requests and rankings topics. No other serving component depends on it.

- `record_ranker`: ranks request records, and publishes rankings and dead letters
- `ranking_records`: encodes a ranking's record, also for the HTTP API
- `request_metadata`: reads a request's headers, and decides whether it has expired
- `expired_backlog`: keeps a long backlog of expired requests from delaying fresh ones
"""
