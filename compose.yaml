# One study on PostgreSQL, with as many workers as you ask for:
#   POSTGRES_PASSWORD=... docker compose up --build --scale tuner=4
services:
  database:
    image: postgres:17
    environment:
      POSTGRES_USER: vecmask
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    volumes:
      - studies:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, vecmask]
      interval: 2s
      retries: 30

  tuner:
    build:
      context: .
      args:
        EXTRAS: postgres,report
    command: >-
      train --algo ppo_mask --env Taxi-v4 -n 100000 -optimize --max-total-trials 100
      --study-name taxi --storage postgresql://vecmask@database/vecmask
    environment:
      PGPASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    volumes:
      # It also keeps the compiled kernels: one tuner compiles them, and the others wait for it.
      - logs:/job/logs
    cpus: 1
    restart: on-failure:3
    depends_on:
      database:
        condition: service_healthy

volumes:
  studies:
  logs:
