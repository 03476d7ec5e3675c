# Start it with `make cluster`, which first writes random secrets to .env. See docs/reference/store.md.
name: quantgate

x-environment: &environment
  AIRFLOW_HOME: /opt/airflow
  AIRFLOW__CORE__EXECUTOR: CeleryExecutor
  AIRFLOW__CORE__DAGS_FOLDER: /opt/shared/dags
  AIRFLOW__CORE__LOAD_EXAMPLES: "False"
  AIRFLOW__CORE__TEST_CONNECTION: Enabled
  AIRFLOW__CORE__FERNET_KEY: ${FERNET_KEY:?run make cluster}
  AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://api-server:8080/execution/
  AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS: admin:admin
  AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE: /opt/shared/passwords.json
  AIRFLOW__API__SECRET_KEY: ${API_SECRET:?run make cluster}
  AIRFLOW__API_AUTH__JWT_SECRET: ${JWT_SECRET:?run make cluster}
  AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: postgresql+psycopg://airflow:${POSTGRES_PASSWORD:?run make cluster}@postgres:5432/airflow
  AIRFLOW__CELERY__RESULT_BACKEND: db+postgresql+psycopg://airflow:${POSTGRES_PASSWORD}@postgres:5432/airflow
  AIRFLOW__CELERY__BROKER_URL: redis://:${REDIS_PASSWORD:?run make cluster}@redis:6379/0
  AIRFLOW__CELERY__WORKER_CONCURRENCY: "1" # A stage uses all of its worker's cores.
  AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT: "60"
  AIRFLOW_CONN_QUANTGATE_STORAGE: >-
    {"conn_type": "aws", "login": "${S3_ACCESS_KEY:?run make cluster}", "password": "${S3_SECRET_KEY:?run make cluster}",
    "extra": {"endpoint_url": "http://storage:8333", "region_name": "us-east-1"}}
  AIRFLOW_CONN_QUANTGATE_STAGING: >-
    {"conn_type": "tensorflow_serving", "host": "staging", "port": 8500, "extra": {"repository": "/models/staged"}}
  AWS_EC2_METADATA_DISABLED: "true"
  QUANTGATE_STORE: s3://quantgate/store
  QUANTGATE_ROOTS: s3://quantgate/data
  QUANTGATE_STORAGE_CONN_ID: quantgate_storage
  QUANTGATE_SERVING_CONN_ID: quantgate_staging
  QUANTGATE_PROMOTED: /models/promoted

x-airflow: &airflow
  build: .
  environment: *environment
  volumes: [shared:/opt/shared, logs:/opt/airflow/logs, models:/models]
  networks: [default, storage]
  init: true
  restart: unless-stopped
  depends_on:
    init: { condition: service_completed_successfully }

x-patience: &patience
  interval: 15s
  timeout: 30s
  retries: 8
  start_period: 60s

x-serving: &serving
  image: tensorflow/serving:2.20.0
  # Without nocopy, the empty volume would take the owner of this image's /models, and no worker could write to it.
  volumes: ["models:/models:ro,nocopy", ./docker/staging.config:/staging.config:ro]
  entrypoint: [tensorflow_model_server, --port=8500, --prefer_tflite_model=true, --max_num_load_retries=0]
  restart: unless-stopped
  healthcheck:
    <<: *patience
    test: [CMD, bash, -c, ": < /dev/tcp/127.0.0.1/8500"]
  depends_on:
    init: { condition: service_completed_successfully }

services:
  postgres:
    image: postgres:15.10-bookworm
    environment:
      POSTGRES_USER: airflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: [postgres:/var/lib/postgresql/data]
    restart: unless-stopped
    healthcheck:
      <<: *patience
      test: [CMD, pg_isready, --host=127.0.0.1, --username=airflow]

  redis:
    image: redis:7.0.15-bookworm
    command: [redis-server, --requirepass, "${REDIS_PASSWORD}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    restart: unless-stopped
    healthcheck:
      <<: *patience
      test: [CMD-SHELL, redis-cli ping | grep PONG]

  storage:
    image: chrislusf/seaweedfs:4.18
    # Only S3 checks credentials, so SeaweedFS's other services stay inside the container.
    command: [server, -dir=/data, -ip=127.0.0.1, -ip.bind=127.0.0.1, -s3, -s3.ip.bind=0.0.0.0, -s3.port.iceberg=0,
              -master.telemetry=false, -master.volumeSizeLimitMB=1024, -volume.max=100]
    environment:
      AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY}
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY}
    ports: ["127.0.0.1:8333:8333"]
    networks: [storage] # Its gRPC port listens beside S3's, so only containers that hold the keys may reach it.
    volumes: [storage:/data]
    restart: unless-stopped
    healthcheck:
      <<: *patience
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]

  # It runs once at each start. `docker compose run init quantgate history` reaches the store too.
  init:
    <<: *airflow
    command: [sh, /opt/quantgate/docker/init.sh]
    environment:
      <<: *environment
      ADMIN_PASSWORD: ${ADMIN_PASSWORD:?run make cluster}
      STAGING_FOLDER: /models/staged
      AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY}
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY}
      AWS_ENDPOINT_URL: http://storage:8333
    restart: "no"
    depends_on:
      postgres: { condition: service_healthy }
      redis: { condition: service_healthy }
      storage: { condition: service_healthy }

  api-server:
    <<: *airflow
    command: [airflow, api-server]
    ports: ["127.0.0.1:8080:8080"]
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8080/api/v2/monitor/health')"]

  scheduler:
    <<: *airflow
    command: [airflow, scheduler, --skip-serve-logs]
    healthcheck:
      <<: *patience
      test: [CMD, airflow, jobs, check, --job-type, SchedulerJob, --local]

  dag-processor:
    <<: *airflow
    command: [airflow, dag-processor]
    healthcheck:
      <<: *patience
      test: [CMD, airflow, jobs, check, --job-type, DagProcessorJob, --local]

  triggerer:
    <<: *airflow
    command: [airflow, triggerer, --skip-serve-logs]
    healthcheck:
      <<: *patience
      test: [CMD, airflow, jobs, check, --job-type, TriggererJob, --local]

  worker:
    <<: *airflow
    command: [airflow, celery, worker, --skip-serve-logs, --pid, /dev/shm/worker.pid]
    deploy:
      replicas: ${WORKERS:-2}
    healthcheck:
      <<: *patience
      test: [CMD-SHELL, "celery --app airflow.providers.celery.executors.celery_executor.app inspect ping -d celery@$$(hostname)"]
    depends_on:
      api-server: { condition: service_healthy }
      staging: { condition: service_healthy }

  # Candidates are load-tested here.
  staging:
    <<: *serving
    command: [--model_config_file=/staging.config]

  # The promoted model. It opens its port after the first promotion.
  serving:
    <<: *serving
    command: [--model_name=nightly_tflite, --model_base_path=/models/promoted/nightly_tflite]
    ports: ["127.0.0.1:8500:8500"]

networks:
  storage:

volumes:
  postgres:
  storage:
  shared:
  logs:
  models:
