"""Shadow work: models score requests whose rankings are already delivered, in a low-priority child process.

That process has its own sidecar and its own connections to Kafka and Redis, so no ranking queues behind its work.

- `dispatcher`: the serving side, which queues the jobs and supervises the process
- `job`: what the serving process hands over for one request
- `__main__`: the shadow process, which receives the jobs
- `runner`: runs the models and publishes the shadow records
- `metrics_report`: moves the shadow process's metrics to the serving process
"""
