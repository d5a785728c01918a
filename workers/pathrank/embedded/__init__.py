"""A Kafka broker, a Redis server and worker processes on the loopback interface, for the demo and the tests.

The broker and the default Redis server require the `demo` extra.
"""
