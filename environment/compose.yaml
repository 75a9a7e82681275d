# The pipeline on the GPUs, with MLflow's UI at http://127.0.0.1:5000. From the project's folder:
#   WINDTUNNEL_USER=$(id -u):$(id -g) docker compose --file environment/compose.yaml up [ui]
name: windtunnel

x-container: &container
  build:
    context: ..
    args: [BASE, TORCH_INDEX]
  init: true
  user: ${WINDTUNNEL_USER:?set it to your user and group IDs, as in 1000:1000}
  # The host's network, so that the UI's 127.0.0.1 is the host's loopback and no port is published.
  network_mode: host
  working_dir: ${PWD}
  volumes:
    - { type: bind, source: "${PWD}", target: "${PWD}" }
  environment:
    HF_HOME: ${PWD}/.windtunnel/cache/huggingface
    TORCH_HOME: ${PWD}/.windtunnel/cache/torch
    # Without a value, a variable is taken from your shell if it is set there.
    CUDA_VISIBLE_DEVICES:
    HF_ENDPOINT:
    HF_TOKEN:
    MLFLOW_EXPERIMENT_NAME:
    MLFLOW_TRACKING_PASSWORD:
    MLFLOW_TRACKING_TOKEN:
    MLFLOW_TRACKING_URI:
    MLFLOW_TRACKING_USERNAME:

services:
  pipeline:
    <<: *container
    command: [bash, run]
    shm_size: 16g
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

  ui:
    <<: *container
    command: [windtunnel, ui]
