#!/usr/bin/env bash
# Starts one node's ranks. Run it on every node, with the same overrides:
#   NODES=2 HEAD=first-node:29400 scripts/torchrun.sh experiment=cifar10 hydra.run.dir=runs/cifar10
set -euo pipefail

# How long a node waits for the others to start. torchrun alone gives HEAD only a minute.
wait=${JOIN_SECONDS:-1800}

exec "${PYTHON:-python}" -m evenstep.launch.torchrun \
  --nnodes "${NODES:-1}" \
  --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
  --max-restarts "${MAX_RESTARTS:-0}" \
  --rdzv-backend c10d \
  --rdzv-endpoint "${HEAD:-127.0.0.1:0}" \
  --rdzv-conf "read_timeout=$wait,join_timeout=$wait${RDZV_CONF:+,$RDZV_CONF}" \
  --rdzv-id "${JOB_ID:-evenstep}" \
  -m evenstep train "$@"
