"""The wire contract: message types, decoding and validation, size limits, timestamp formats and topic names.

The only dependency of this package is msgspec, so producers and consumers can import it without numpy or Kafka.
"""
