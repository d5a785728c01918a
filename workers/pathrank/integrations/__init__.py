"""Adapters for other libraries. Only `langchain` imports its library, which is an optional dependency.

`cypher` builds a request from the paths of a Cypher query. It reads the drivers' objects with `cypher_results`, and
converts their properties with `cypher_properties`. `langchain` is a LangChain retriever.
"""
