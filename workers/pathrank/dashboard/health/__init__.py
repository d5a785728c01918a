"""The health of a whole deployment.

Every worker writes its heartbeat and its traffic counts to Redis, with `pathrank.agents.heartbeat`. An evaluate
worker's `collector` reads them and measures `consumer_lag` on the brokers, and `report` applies the rules in `causes`.
"""
