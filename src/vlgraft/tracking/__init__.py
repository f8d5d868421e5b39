"""Records stages in MLflow, by way of an outbox on disk that outlasts any outage."""
