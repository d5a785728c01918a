"""The HTTP API, which the api role serves.

- `server`: authenticates and routes requests, and maps errors to responses
- `listener`, `bodies`: accept connections, and read request bodies
- `overload`: decides which requests to shed
- `ranking_queue`, `traffic_log`: rank requests, and publish them with their rankings in the background
- `message_writer`: writes events and feedback to Kafka and Redis
- `agent_routes`: an agent's profile, export and merge
- `json_editing`, `errors`, `openapi`, `access_token`: the wire format and the token
"""
