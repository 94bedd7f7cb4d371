# docs/docker.md says how to make the secrets and start this.
name: blockmark

x-blockmark: &blockmark
  # The keyring is readable by its owner alone, so the containers run as that user.
  user: "${BLOCKMARK_UID:-1000}"
  read_only: true
  tmpfs: ["/tmp:size=64m"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 2m
  environment:
    BLOCKMARK_BROKER: kafka:9092
    BLOCKMARK_HOST: 0.0.0.0
    BLOCKMARK_TOKEN_FILE: /run/secrets/token
    BLOCKMARK_LEDGER: postgresql://blockmark@ledger/blockmark
    PGPASSFILE: /run/secrets/pgpass
  secrets: [keyring, token, pgpass]
  # /data is the working folder, so it holds the processors' state and the web database.
  volumes: [cache:/cache, data:/data]
  depends_on:
    kafka: {condition: service_healthy}
    ledger: {condition: service_healthy}
  healthcheck:
    test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8470/readyz')"]
    start_period: 3m
  build: &build
    context: ..
    dockerfile: docker/Dockerfile

services:
  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_LISTENERS: INSIDE://:9092,CONTROLLER://localhost:9093,HOST://:9094
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:9092,HOST://127.0.0.1:9094
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT,HOST:PLAINTEXT
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    ports: ["127.0.0.1:9094:9094"]
    volumes: [kafka:/var/lib/kafka/data]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "localhost:9092"]
      interval: 10s
      timeout: 20s
      retries: 12

  ledger:
    image: postgres:17.6
    restart: unless-stopped
    # Receipts go to random places in a large index, which the defaults of 128 MB and 1 GB make slow.
    command: [postgres, -c, shared_buffers=1GB, -c, max_wal_size=8GB]
    environment:
      POSTGRES_USER: blockmark
      POSTGRES_PASSWORD_FILE: /run/secrets/ledger_password
    secrets: [ledger_password]
    volumes: [ledger:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, blockmark]
      interval: 5s
      retries: 24

  # A processor that also serves the routes and the page, for the whole group.
  web:
    <<: *blockmark
    command: [serve, --port, "8470"]
    ports: ["127.0.0.1:8470:8470"]

  processor:
    <<: *blockmark
    command: [serve, --metrics-port, "8470"]
    deploy: {replicas: 2}

  worker:
    <<: *blockmark
    build:
      <<: *build
      args: {EXTRAS: "[generate,postgresql]"}
    command: [worker, --model, "${BLOCKMARK_MODEL:-openai-community/gpt2}", --metrics-port, "8470"]
    # The worker keeps no state, and has no need to see the processors'.
    volumes: [cache:/cache]
    working_dir: /cache

  prometheus:
    image: prom/prometheus:v2.53.4
    restart: unless-stopped
    secrets: [token]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ../dashboards/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../dashboards/rules.yml:/etc/prometheus/rules.yml:ro
      - prometheus:/prometheus

  alertmanager:
    image: prom/alertmanager:v0.28.1
    restart: unless-stopped
    ports: ["127.0.0.1:9093:9093"]
    volumes:
      - ../dashboards/alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro

  grafana:
    image: grafana/grafana:11.6.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana_password
    secrets: [grafana_password]
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../dashboards/grafana/provisioning:/etc/grafana/provisioning:ro
      - ../dashboards/grafana/dashboards:/etc/grafana/dashboards:ro

# These are mounted with the modes that they have on the host, which make_secrets.sh sets.
secrets:
  # A folder, because a mounted file would not show the keyring's atomic replacement.
  keyring: {file: secrets/keyring}
  token: {file: secrets/token}
  ledger_password: {file: secrets/ledger_password}
  pgpass: {file: secrets/pgpass}
  grafana_password: {file: secrets/grafana_password}

volumes:
  cache:
  data:
  kafka:
  ledger:
  prometheus:
