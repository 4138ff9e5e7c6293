# A gateway, two workers, PostgreSQL, Prometheus and Grafana. In this folder:
#
#   ./make-secrets && docker compose up --detach --build
#   docker compose exec gateway aloft keys create default
#
# The API and its dashboard are on port 8080, and Grafana is on 3000, both for this machine only.

name: aloft

x-aloft: &aloft
  image: aloft
  pull_policy: never
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-gateway-environment: &gateway-environment
  ALOFT_CONFIG: /etc/aloft/models.toml
  ALOFT_ADMIN_KEY: ${ALOFT_ADMIN_KEY:?run ./make-secrets first}
  ALOFT_METRICS_KEY: ${ALOFT_METRICS_KEY:?}
  PGPASSWORD: ${POSTGRES_PASSWORD:?}
  HF_TOKEN: ${HF_TOKEN:-}

services:
  gateway:
    <<: *aloft
    # Only one service builds the image. Several that export one tag at once can fail.
    build:
      context: ..
      dockerfile: docker/Dockerfile
    command: [serve]
    environment: *gateway-environment
    # The folder, since a file that is mounted alone does not follow an editor's save.
    volumes: ["./config:/etc/aloft:ro", "gateway:/var/lib/aloft"]
    ports: ["127.0.0.1:8080:8080"]
    stop_grace_period: 45s
    depends_on:
      join-token: { condition: service_completed_successfully }

  # Makes the workers' token, once.
  join-token:
    <<: *aloft
    restart: "no"
    entrypoint: [sh, -c, "test -s join.token || aloft keys create --pool workers > join.token"]
    environment: *gateway-environment
    volumes: ["./config:/etc/aloft:ro", "workers:/var/lib/aloft"]
    healthcheck: { disable: true }
    depends_on:
      postgres: { condition: service_healthy }

  worker:
    <<: *aloft
    entrypoint: [sh, -c, "ALOFT_JOIN_TOKEN=$$(cat join.token) exec aloft worker --join gateway:8080 --pool workers"]
    environment:
      HF_TOKEN: ${HF_TOKEN:-}
    volumes: ["workers:/var/lib/aloft"]
    deploy: { replicas: 2 }
    depends_on: [gateway]

  postgres:
    image: docker.io/library/postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: aloft
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, aloft]
      interval: 2s
      retries: 30

  prometheus:
    image: docker.io/prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../deploy/monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    secrets: [metrics-key]

  grafana:
    image: docker.io/grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/aloft.json
    volumes:
      - ./grafana:/etc/grafana/provisioning:ro
      - ../deploy/monitoring/grafana.json:/etc/grafana/dashboards/aloft.json:ro
    ports: ["127.0.0.1:3000:3000"]

secrets:
  metrics-key: { environment: ALOFT_METRICS_KEY }

volumes:
  gateway:
  workers:
  postgres:
  prometheus:
