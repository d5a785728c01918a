"""The ranking algorithms, model training and rollout statistics. Start reading at `pipeline`.

Nothing here connects to Kafka or Redis or reads a clock: the current time is always a parameter.
"""
