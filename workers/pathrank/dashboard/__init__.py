"""The read-only dashboard that evaluate workers serve.

`server` is the HTTP server and its authentication, and `routes` lists the JSON API. `health`, `overview`, `learning`,
`agent_profile` and `explain` build its responses. `static/` holds the page, which is plain JavaScript with no build
step.
"""
