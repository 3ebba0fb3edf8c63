# Adds MLflow. Needs the `mlflow` extra.
mlflow:
  _target_: evenstep.tracking.mlflow_logger.MLflow
  tracking_uri: null  # null follows MLFLOW_TRACKING_URI, or else is mlflow.db where you start
  experiment: null  # null follows MLFLOW_EXPERIMENT_NAME, or else is evenstep
  axis: records  # or step
