name: pathrank

x-pathrank: &pathrank
  build: { context: ., dockerfile: deploy/Dockerfile }
  # .env can set any PATHRANK_* variable, including the servers, which default to those of this file.
  env_file: [deploy/compose.env, { path: .env, required: false }]
  # These take precedence over .env, because the health checks and Prometheus depend on them.
  environment: &settings
    PATHRANK_HEALTH_HOST: 0.0.0.0
    PATHRANK_HEALTH_PORT: "8080"
  read_only: true
  # Workers store published models in /tmp. A volume keeps them on disk, whereas a tmpfs would use memory.
  volumes: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  logging: &logging
    driver: local

x-worker: &worker
  <<: *pathrank
  restart: unless-stopped
  stop_grace_period: 45s
  depends_on:
    topics: { condition: service_completed_successfully }
    redis: { condition: service_healthy }
  healthcheck:
    test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8080/readyz')"]
    interval: 10s
    timeout: 5s
    start_period: 30s

services:
  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    logging: *logging
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:29093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_LISTENERS: HOST://0.0.0.0:9092,COMPOSE://0.0.0.0:29092,CONTROLLER://127.0.0.1:29093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,COMPOSE://kafka:29092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,COMPOSE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: COMPOSE
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: "0"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:29092"]
      interval: 15s
      timeout: 15s
      retries: 10

  redis:
    image: redis:8.10.1
    restart: unless-stopped
    logging: *logging
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction, --hash-max-listpack-value, "256"]
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD-SHELL, "redis-cli -p 6379 ping | grep -q PONG"]
      interval: 5s
      retries: 60

  topics:
    <<: *pathrank
    command: [topics]
    depends_on:
      kafka: { condition: service_healthy }

  ingest:
    <<: *worker
    command: [worker, ingest]

  rank:
    <<: *worker
    command: [worker, rank]

  evaluate:
    <<: *worker
    command: [worker, evaluate]
    environment:
      <<: *settings
      PATHRANK_DASHBOARD_HOST: 0.0.0.0
      PATHRANK_DASHBOARD_PORT: ${PATHRANK_DASHBOARD_PORT:-8700}
    ports: ["127.0.0.1:${PATHRANK_DASHBOARD_PORT:-8700}:${PATHRANK_DASHBOARD_PORT:-8700}"]

  # It trains nothing until .env sets PATHRANK_TRAINING_SCOPE to pool or agent. With PATHRANK_ROLLOUT_AUTO_START=true,
  # a published model starts its rollout once its gates pass.
  train:
    <<: *worker
    command: [worker, train]

  # The replicas share PATHRANK_API_TOKEN from .env, or else one generated token, which each of them logs.
  api:
    <<: *worker
    command: [worker, api]
    environment:
      <<: *settings
      PATHRANK_API_HOST: 0.0.0.0
      PATHRANK_API_PORT: "8710"

  # Replicas cannot publish the same port, so this service does.
  api-proxy:
    image: haproxy:3.2-alpine
    restart: unless-stopped
    logging: *logging
    ports: ["127.0.0.1:${PATHRANK_API_PORT:-8710}:8710"]
    volumes: ["./deploy/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    depends_on:
      api: { condition: service_healthy }
    healthcheck:
      test: [CMD-SHELL, "wget -q -O /dev/null http://127.0.0.1:8710/openapi.json"]
      interval: 10s

  prometheus:
    image: prom/prometheus:v3.13.2
    restart: unless-stopped
    logging: *logging
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:9090/-/ready"]
      interval: 15s

volumes:
  kafka:
  redis:
  prometheus:
