# docs/operations.md describes the variables and the scale-out profile.
name: layerdiff

x-layerdiff: &layerdiff
  build: .
  restart: unless-stopped
  init: true
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes: ["data:/data"]
  environment:
    LAYERDIFF_TOKEN: ${LAYERDIFF_TOKEN:-}
    LAYERDIFF_DATABASE_URL: postgresql://layerdiff@postgres/layerdiff
    # Outside the URL, a password needs no escaping.
    PGPASSWORD: &password ${POSTGRES_PASSWORD:?Choose a password and put it in .env}
    # Every server must see every frame, so the key turns S3 on for all of them.
    LAYERDIFF_S3_URL: ${S3_SECRET_KEY:+s3://layerdiff/frames}
    AWS_ENDPOINT_URL: http://seaweedfs:8333
    AWS_DEFAULT_REGION: us-east-1
    AWS_ACCESS_KEY_ID: layerdiff
    AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:-}
    TMPDIR: /data
  depends_on:
    postgres: { condition: service_healthy }
    bucket: { condition: service_completed_successfully, required: false }

services:
  server:
    <<: *layerdiff
    ports: ["${BIND_ADDRESS:-127.0.0.1}:${SERVER_PORT:-8470}:8470"]

  postgres:
    image: postgres:17
    restart: unless-stopped
    user: postgres
    shm_size: 256mb
    environment:
      POSTGRES_USER: layerdiff
      POSTGRES_PASSWORD: *password
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, since the server that initializes the database listens on its socket only.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=layerdiff]
      interval: 5s
      retries: 12

  server2:
    <<: *layerdiff
    profiles: [scale-out]
    command: [layerdiff, serve, --host, 0.0.0.0, --port, "8470", --no-worker]
    ports: ["${BIND_ADDRESS:-127.0.0.1}:${SERVER2_PORT:-8471}:8470"]

  worker:
    <<: *layerdiff
    profiles: [scale-out]
    command: [layerdiff, worker]
    deploy: { replicas: 2 }
    healthcheck: { disable: true } # it opens no port, and others take over its leases

  seaweedfs:
    image: chrislusf/seaweedfs:4.18
    profiles: [scale-out]
    restart: unless-stopped
    stop_grace_period: 1m
    # With no key SeaweedFS lets anyone in. The image's own entry point drops root.
    entrypoint:
      - /bin/sh
      - -c
      - ': "$${AWS_SECRET_ACCESS_KEY:?set S3_SECRET_KEY in .env}"; exec /entrypoint.sh "$$@"'
      - sh
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1 # the master, volume and filer ports ask for no key
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
      - -volume.max=0
      - -master.volumeSizeLimitMB=1024
      - -master.volumePreallocate=false
      - -master.telemetry=false
    environment:
      AWS_ACCESS_KEY_ID: layerdiff
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:-}
    volumes: ["objects:/data"]
    healthcheck:
      test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:8333/healthz"]
      interval: 5s
      retries: 24

  bucket:
    <<: *layerdiff
    profiles: [scale-out]
    restart: "no"
    healthcheck: { disable: true }
    depends_on:
      seaweedfs: { condition: service_healthy }
    command:
      - python
      - -c
      - |
        import boto3
        s3 = boto3.client("s3")
        if "layerdiff" not in [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]:
            s3.create_bucket(Bucket="layerdiff")

volumes:
  data:
  postgres:
  objects:
