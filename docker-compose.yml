# docker compose up            trains, and shows it at http://127.0.0.1:3000
# docker compose up grafana    only watches the runs in ./runs
# docs/deployment.md lists the VOLERY_ variables, with which this file needs no edits.
name: volery

# Without VOLERY_UID a container starts as root, and its entrypoint becomes the owner of the runs folder.
x-user: &user ${VOLERY_UID:-0}:${VOLERY_GID:-${VOLERY_UID:-0}}
x-ids: &ids
  VOLERY_UID: ${VOLERY_UID:-}
  VOLERY_GID: ${VOLERY_GID:-}

# SELinux would deny a container the mounted folders. Mounting them with `z` would relabel the user's files instead.
x-security: &security [label=disable]

# Docker hands every container the proxy in its client's config. These talk only within the stack.
x-no-proxy: &no-proxy {http_proxy: "", HTTP_PROXY: ""}

x-checks: &checks {interval: 5s, timeout: 15s, retries: 6, start_period: 120s}

# Without torch and Ray, so that watching needs no large image.
x-light: &light
  build:
    context: .
    dockerfile: deploy/Dockerfile
    args: {SYSTEM_PACKAGES: "", REQUIREMENTS: prometheus-client psutil pydantic}
  init: true
  security_opt: *security

x-node: &node
  build:
    context: .
    dockerfile: deploy/Dockerfile
    args:
      BASE_IMAGE: ${VOLERY_BASE_IMAGE:-python:3.11.13-slim-bookworm}
      APT_PACKAGES: ${VOLERY_APT:-}
      PIP_PACKAGES: ${VOLERY_PIP:-}
      TORCH_INDEX: ${VOLERY_TORCH_INDEX:-}
  init: true
  user: *user
  security_opt: *security
  shm_size: 1gb
  environment: &node-environment
    <<: *ids
    RAY_AUTH_TOKEN_PATH: /secrets/ray-token
    VOLERY_GPU_COMMAND: docker compose -f docker-compose.yml -f deploy/gpu.yml up
  volumes:
    - ${VOLERY_PROJECT:-./deploy/project}:/project
    - ${VOLERY_RUNS:-./runs}:/runs
    - secrets:/secrets:ro

services:
  setup:
    <<: *light
    command: [setup]
    user: "0:0"
    network_mode: none
    environment: *ids
    volumes:
      - ${VOLERY_PROJECT:-./deploy/project}:/project:ro
      - ${VOLERY_RUNS:-./runs}:/runs
      - ./deploy/prometheus:/monitoring-source/prometheus:ro
      - ./deploy/grafana:/monitoring-source/grafana:ro
      - monitoring:/monitoring
      - secrets:/secrets

  choose-job:
    <<: *light
    command: [choose-job]
    user: "0:0"
    network_mode: none
    environment:
      <<: *ids
      # Without a value, so that one that is not set can be told from one that is empty.
      VOLERY_JOB:
      VOLERY_PROJECT:
      VOLERY_RUNS:
    volumes:
      - ${VOLERY_PROJECT:-./deploy/project}:/project:ro
      - ${VOLERY_RUNS:-./runs}:/runs:ro
      - secrets:/secrets
    depends_on:
      setup: {condition: service_completed_successfully}

  redis:
    image: redis:8.2.1-alpine
    command: [redis-server, /secrets/redis.conf]
    user: "65534:65534"
    volumes: [secrets:/secrets:ro]
    depends_on:
      setup: {condition: service_completed_successfully}
    healthcheck:
      <<: *checks
      test: [CMD-SHELL, "REDISCLI_AUTH=$$(sed -n 's/^requirepass //p' /secrets/redis.conf) redis-cli ping | grep -q PONG"]
    restart: unless-stopped

  head:
    <<: *node
    command: [head]
    ports: ["127.0.0.1:${VOLERY_RAY_PORT:-8265}:8265"]
    depends_on:
      setup: {condition: service_completed_successfully}
    healthcheck:
      <<: *checks
      test: [CMD, python3, /opt/volery/entrypoint.py, healthy, "8265", /api/gcs_healthz]
    restart: unless-stopped
    stop_grace_period: 20s

  worker:
    <<: *node
    command: [worker]
    deploy:
      replicas: ${VOLERY_WORKERS:-2}
    depends_on:
      head: {condition: service_healthy}
      redis: {condition: service_healthy}
    healthcheck:
      <<: *checks
      test: [CMD, python3, /opt/volery/entrypoint.py, healthy, "52365", /api/local_raylet_healthz]
    restart: unless-stopped
    stop_grace_period: 20s

  job:
    <<: *node
    command: [job]
    environment:
      <<: *node-environment
      VOLERY_JOB: ${VOLERY_JOB:-} # unread: Compose replaces the container when it changes
    depends_on:
      choose-job: {condition: service_completed_successfully}
      worker: {condition: service_healthy}
    restart: on-failure:5
    stop_grace_period: 60s

  # docker compose run --rm volery COMMAND
  volery:
    <<: *node
    profiles: [commands]
    pull_policy: build # as `up --build` passes over it
    depends_on:
      setup: {condition: service_completed_successfully}

  metrics:
    <<: *light
    command: [metrics, /runs, --host, 0.0.0.0]
    user: *user
    environment: *ids
    volumes: ["${VOLERY_RUNS:-./runs}:/runs:ro"]
    depends_on:
      setup: {condition: service_completed_successfully}
    healthcheck:
      <<: *checks
      test: [CMD, python3, /opt/volery/entrypoint.py, healthy, "9464", /metrics]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    command: [--config.file=/monitoring/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    ports: ["127.0.0.1:${VOLERY_PROMETHEUS_PORT:-9090}:9090"]
    volumes:
      - monitoring:/monitoring:ro
      - prometheus:/prometheus
    environment:
      <<: *no-proxy
      VOLERY_METRICS: ${VOLERY_METRICS:-} # unread: Compose replaces a container for this, and not for a changed config
    configs: [{source: targets, target: /etc/volery/targets.yml}]
    depends_on:
      metrics: {condition: service_healthy}
    healthcheck:
      <<: *checks
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.3.1
    ports: ["127.0.0.1:${VOLERY_GRAFANA_PORT:-3000}:3000"]
    environment:
      <<: *no-proxy
      GF_PATHS_PROVISIONING: /monitoring/grafana/provisioning
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /monitoring/grafana/dashboards/volery.json
      # Whoever reaches the port may look, and there is no account to guess the password of.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      # Each of these would otherwise contact another host.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PLUGIN_ADMIN_ENABLED: "false"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
    volumes: [monitoring:/monitoring:ro]
    depends_on:
      prometheus: {condition: service_healthy}
    healthcheck:
      <<: *checks
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
    restart: unless-stopped

configs:
  targets:
    content: |
      - targets: ["${VOLERY_METRICS:-metrics:9464}"]

volumes:
  secrets:
  monitoring:
  prometheus:
