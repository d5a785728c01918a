"""Kafka access.

Workers use aiokafka, through `batch_consumer`, `async_consumer`, `producer`, `dead_letters` and `patches`. The client
and the commands use the blocking kafka-python, through `connection`, `admin`, `topic_reader` and `header_names`.
"""
