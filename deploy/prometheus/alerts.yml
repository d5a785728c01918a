groups:
  - name: pathrank
    rules:
      - alert: PathrankRoleDown
        expr: >-
          absent(up{job="pathrank", role="ingest"} == 1)
          or absent(up{job="pathrank", role="rank"} == 1)
          or absent(up{job="pathrank", role="evaluate"} == 1)
          or absent(up{job="pathrank", role="api"} == 1)
        for: 2m
        labels: { severity: page }
        annotations: { summary: A role has no running worker. }
      - alert: PathrankNotReady
        expr: pathrank_ready == 0
        for: 5m
        labels: { severity: page }
        annotations: { summary: A worker is stalled or is waiting for a service; its /readyz endpoint reports the cause. }
      - alert: PathrankLag
        expr: sum by (role, topic) (pathrank_lag_records) > 1000 and sum by (role, topic) (delta(pathrank_lag_records[5m])) >= 0
        for: 10m
        labels: { severity: page }
        annotations: { summary: Consumer lag is above 1000 records and is not decreasing. }
      - alert: PathrankUnpersonalised
        expr: sum(rate(pathrank_unpersonalised_total[5m])) / sum(rate(pathrank_rankings_total[5m])) > 0.01
        for: 5m
        labels: { severity: page }
        annotations: { summary: Over 1% of rankings are served without the agent's complete state. }
      - alert: PathrankSlowRankings
        expr: histogram_quantile(0.99, sum by (le) (rate(pathrank_rank_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: The p99 ranking latency is above 100 ms. }
      - alert: PathrankFallbacks
        expr: sum(rate(pathrank_fallbacks_total[5m])) / sum(rate(pathrank_rankings_total[5m])) > 0.05
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: Model fallbacks exceed 5% of rankings. }
      - alert: PathrankDeadLetters
        expr: sum by (topic) (increase(pathrank_dead_letters_total[10m])) > 0
        labels: { severity: ticket }
        annotations: { summary: Records were rejected; see pathrank dead-letters list. }
      - alert: PathrankRollback
        expr: sum(increase(pathrank_decisions_total{action="rollback"}[30m])) > 0
        labels: { severity: ticket }
        annotations: { summary: A model was rolled back; see pathrank rollout status. }
      - alert: PathrankRefill
        expr: sum(increase(pathrank_refills_total[10m])) > 0
        labels: { severity: ticket }
        annotations: { summary: Redis lost state and it was rebuilt from the topics. }
      - alert: PathrankIncompleteRebuild
        expr: sum by (topic) (increase(pathrank_missing_records_total{topic=~"events|feedback"}[1h])) > 0
        labels: { severity: page }
        annotations: { summary: The broker deleted records that the state needs; check the retention of the topic. }
      - alert: PathrankExpiredRequests
        # The requests topic also holds the requests that the HTTP API has served, which cannot expire.
        expr: >-
          (sum(rate(pathrank_expired_requests_total[5m])) > 0) > 0.01 * (
            sum(rate(pathrank_records_total{topic="requests"}[5m]))
            - (sum(rate(pathrank_api_responses_total{route="/v1/rank", status="200"}[5m])) or vector(0))
          )
        for: 10m
        labels: { severity: page }
        annotations: { summary: Over 1% of requests expire before they are ranked; add rank workers. }
      - alert: PathrankUnknownFields
        # A series starts with its first unknown field, which `increase` alone would miss.
        expr: >-
          sum by (topic, likely_field) (
          increase(pathrank_unknown_fields_total{likely_field!="other"}[30m]) > 0
          or (pathrank_unknown_fields_total{likely_field!="other"} unless pathrank_unknown_fields_total offset 30m)
          )
        labels: { severity: ticket }
        annotations: { summary: Messages have an ignored field that resembles a known one; the worker's log names both. }
      - alert: PathrankShadowRestarts
        expr: sum(increase(pathrank_shadow_restarts_total[30m])) > 0
        labels: { severity: ticket }
        annotations: { summary: A shadow process exited; see the log of its rank or api worker. }
      - alert: PathrankApiUnavailable
        expr: sum(rate(pathrank_api_responses_total{status="503"}[5m])) > 0.01 * sum(rate(pathrank_api_responses_total[5m]))
        for: 5m
        labels: { severity: page }
        annotations: { summary: Over 1% of API requests get a 503; add replicas or check Kafka and Redis. }
      - alert: PathrankApiErrors
        # A series starts with its first error, which `increase` alone would miss.
        expr: >-
          sum by (route) (
          increase(pathrank_api_responses_total{status="500"}[30m]) > 0
          or (pathrank_api_responses_total{status="500"} unless pathrank_api_responses_total offset 30m)
          )
        labels: { severity: ticket }
        annotations: { summary: The API had an internal error; the api worker's log has the traceback. }
      - alert: PathrankApiUnloggedRequests
        expr: sum by (reason) (increase(pathrank_api_unlogged_requests_total[30m])) > 0
        labels: { severity: ticket }
        annotations: { summary: Served requests did not reach Kafka; training and rollouts lack them. }
      - alert: PathrankTrainingFailed
        expr: sum(increase(pathrank_trainings_total{outcome="failed"}[1h])) > 0
        labels: { severity: ticket }
        annotations: { summary: A training failed; see the train worker's log. }
      - alert: PathrankEvaluateErrors
        expr: sum by (cause) (increase(pathrank_evaluate_errors_total[30m])) > 0
        labels: { severity: ticket }
        annotations: { summary: Evaluation skipped valid data; the evaluate worker's log names the error. }
