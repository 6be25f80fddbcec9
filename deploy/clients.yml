# Publishes the port of outside clients. The job must have --listen 0.0.0.0:7400, so its link is encrypted.
# docker compose -f docker-compose.yml -f deploy/clients.yml up
services:
  job:
    ports: ["${VOLERY_CLIENTS_HOST:-127.0.0.1}:${VOLERY_CLIENTS_PORT:-7400}:7400"]
