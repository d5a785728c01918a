"""Every Prometheus metric. No label value contains user input."""

from prometheus_client import Counter, Gauge, Histogram

from pathrank_schemas.topics import INBOUND_KINDS

LATENCY_BUCKETS_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)

# Metrics that several roles report.
RECORDS = Counter("pathrank_records", "Counts the records that this worker consumed, by topic.", ["topic"])
LAG = Gauge(
    "pathrank_lag_records",
    "Reports the number of unprocessed records in this worker's partitions, by topic.",
    ["topic"],
)
DEAD_LETTERS = Counter(
    "pathrank_dead_letters",
    "Counts the records that were rejected and sent to the dead-letter topic, by source topic.",
    ["topic"],
)
DEAD_LETTER_REASONS = Counter(
    "pathrank_dead_letter_reasons",
    "Counts the dead letters by source topic, and by the rejected field with the category of its error.",
    ["topic", "reason"],
)
UNKNOWN_FIELDS = Counter(
    "pathrank_unknown_fields",
    "Counts the ignored fields in a sample of the messages, by topic and by the field that was likely meant, or other.",
    ["topic", "likely_field"],
)
READY = Gauge("pathrank_ready", "Reports 1 while the worker passes its readiness check, and 0 otherwise.")
RETRIES = Counter(
    "pathrank_retries", "Counts the Kafka and Redis operations that failed and were retried, by service.", ["service"]
)
STATE_REBUILDS = Counter("pathrank_refills", "Counts the times a partition was rewound because Redis had lost state.")
MISSING_RECORDS = Counter(
    "pathrank_missing_records",
    "Counts the offsets that this worker had to read, as for a state rebuild, but the broker had deleted, by topic.",
    ["topic"],
)

# The ingest role.
INGEST_DELAY = Histogram(
    "pathrank_ingest_delay_seconds",
    "Measures the time from the timestamp of a batch's first record until the batch is written to Redis.",
    buckets=LATENCY_BUCKETS_SECONDS,
)

# The rank and api roles.
RANKINGS = Counter("pathrank_rankings", "Counts the published or returned rankings, by arm.", ["arm"])
RANK_SECONDS = Histogram(
    "pathrank_rank_seconds",
    "Measures the time from fetching or receiving a request until its ranking is ready to be sent.",
    buckets=LATENCY_BUCKETS_SECONDS,
)
UNPERSONALIZED = Counter(
    "pathrank_unpersonalised",
    "Counts the rankings that were computed without the agent's complete profile, by reason.",
    ["reason"],
)
MODEL_SECONDS = Histogram(
    "pathrank_model_seconds",
    "Measures the latency that the model adds to a request that is not batched with others.",
    buckets=LATENCY_BUCKETS_SECONDS,
)
FALLBACKS = Counter("pathrank_fallbacks", "Counts the requests that the model did not score, by reason.", ["reason"])
SHADOW_SHED = Counter(
    "pathrank_shadow_shed",
    "Counts the requests whose shadow record was dropped, because the shadow queue was full, the shadow process "
    "exited or publishing failed.",
)
EMBEDDING_MISMATCHES = Counter(
    "pathrank_embedding_mismatches", "Counts the query embeddings whose size differs from the size the model expects."
)
SIDECAR_RESTARTS = Counter("pathrank_sidecar_restarts", "Counts the restarts of the model's sidecar process.")
SHADOW_RESTARTS = Counter("pathrank_shadow_restarts", "Counts the restarts of the shadow process.")
EXPIRED_REQUESTS = Counter(
    "pathrank_expired_requests", "Counts the requests that were too old to be ranked, by reason.", ["reason"]
)

# The api role.
API_RESPONSES = Counter(
    "pathrank_api_responses", "Counts the API's responses, by route template and status code.", ["route", "status"]
)
API_UNLOGGED_REQUESTS = Counter(
    "pathrank_api_unlogged_requests",
    "Counts the served requests for which the request or the ranking was not published to Kafka, by reason.",
    ["reason"],
)
API_BUFFER_BYTES = Gauge(
    "pathrank_api_buffer_bytes", "Reports the size of the served requests and rankings that await Kafka."
)
API_UNAPPLIED_MESSAGES = Counter(
    "pathrank_api_unapplied_messages",
    "Counts the accepted events and feedback that the API could not write to Redis, and left to the ingest workers.",
)

# The evaluate role.
LATE_RECORDS = Counter(
    "pathrank_late_records", "Counts the records that evaluation skipped because they predate its retention window."
)
UNREADABLE_RECORDS = Counter(
    "pathrank_unreadable_records", "Counts the records that evaluation could not decode, by topic.", ["topic"]
)
EVALUATE_ERRORS = Counter(
    "pathrank_evaluate_errors",
    "Counts the errors that made evaluation skip valid data, by cause: an exception, or a Redis key that is unusable.",
    ["cause"],
)
DECISIONS = Counter("pathrank_decisions", "Counts the rollout decisions that this worker made, by action.", ["action"])

# The train role.
TRAININGS = Counter(
    "pathrank_trainings",
    "Counts the trainings, by outcome: published, insufficient_data, discarded or failed.",
    ["outcome"],
)
TRAINING_SECONDS = Gauge("pathrank_training_seconds", "Reports the duration of the latest training.")
NEW_RATED_REQUESTS = Gauge(
    "pathrank_new_rated_requests",
    "Reports the number of requests that were rated since the latest training, in the scope that has the most.",
)

# Prometheus sees no increase in a series whose first sample is 1, so the series that alerts use are created at 0.
DECISIONS.labels("rollback")
TRAININGS.labels("failed")
EVALUATE_ERRORS.labels("exception")
EVALUATE_ERRORS.labels("redis")
for _kind in INBOUND_KINDS:
    DEAD_LETTERS.labels(_kind)
    MISSING_RECORDS.labels(_kind)
for _reason in ("ttl", "deadline", "skipped"):
    EXPIRED_REQUESTS.labels(_reason)
for _reason in ("buffer_full", "too_large", "rejected"):
    API_UNLOGGED_REQUESTS.labels(_reason)
