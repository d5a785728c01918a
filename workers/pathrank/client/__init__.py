"""The Python clients for a running deployment. Applications import them and the request builders from `pathrank`.

`client` and `async_client` validate a call with `messages`, and pass it to a `transport`: `http_transport`, or
`kafka_transport` with its `response_listener`. `waiting` lets both clients run the same transport code.

`requests` builds requests from paths or a networkx graph, and `sampling` keeps them within the limits. `encoding`
converts Python values to JSON, and `results` converts results back. `bulk` and `dead_letters` implement the commands
that publish files and replay rejected records.
"""
