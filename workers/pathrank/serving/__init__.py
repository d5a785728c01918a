"""The components that rank requests and score them in shadow, for any transport.

- `runtime`: assembles and runs the components below
- `kafka_transport`: connects them to the requests and rankings topics
- `ranking_service`: ranks a group of requests
- `profile_loader`: reads profiles from Redis under a deadline
- `shadow`: the low-priority process that runs models on requests that have been served
- `predictor`: obtains a model's predictions, or the reason for falling back to the static ranking
- `timing_sample`: selects the shadow requests whose latency is measured
- `model_registry`: selects the model for an agent and keeps it loaded
- `sidecar`: a child process in which models run
- `subprocesses`: starts, calls and restarts the sidecars and the shadow process
"""
