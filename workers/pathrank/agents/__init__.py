"""The Faust agents, one module for each worker role.

- `ingest` writes events and feedback to the profiles in Redis.
- `rank` publishes a ranking for each request.
- `evaluate` joins rankings, shadow records and feedback, controls rollouts and serves the dashboard.
- `train` retrains the model on new feedback, and publishes it to shadow.
- `api` serves rankings over HTTP. It consumes no topic, so it has background tasks only.

Each of these defines `ROLE`, which adds the agent and its background tasks to the application. `context` holds what a
role receives, and `heartbeat` reports a worker of any role to the dashboard.

A Faust agent is a stream processor. It is unrelated to the `agent_id` of messages, which identifies a user.
"""
