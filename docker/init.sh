#!/bin/sh
# Prepares the database, the login, the bucket, the demo's data and the staging server. Safe to run again.
set -eu

airflow db migrate
(umask 077; printf '{"admin": "%s"}' "$ADMIN_PASSWORD" > "$AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE")
python -c 'import s3fs; s3fs.S3FileSystem().makedirs("quantgate", exist_ok=True)'
quantgate init --demo-data --dags-folder "$AIRFLOW__CORE__DAGS_FOLDER"

# TensorFlow Serving opens its port only once it has a version to load.
if [ ! -d "$STAGING_FOLDER/model/1" ]; then
    quantgate export --model "$QUANTGATE_ROOTS/demo/model.keras" --format tflite --output "$STAGING_FOLDER/model/1"
fi
touch "$STAGING_FOLDER/quantgate-expiry-of-model-1"  # It marks that version as a placeholder.

mkdir -p "$QUANTGATE_PROMOTED/nightly_tflite"

# Unpausing starts the run of the last midnight. It is done once, so that a DAG which you have paused stays paused.
airflow dags reserialize
unpaused="$(dirname "$AIRFLOW__CORE__DAGS_FOLDER")/nightly_tflite.unpaused"
if [ ! -e "$unpaused" ]; then
    airflow dags unpause nightly_tflite
    touch "$unpaused"
fi
