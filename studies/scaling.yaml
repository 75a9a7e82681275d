question: How does training scale with the GPUs, for a fixed total batch and for a fixed batch on each?
about_gpus: true
grid:
  train.batch_scope: [total, process]
  launch.processes: [1, 2, 4, 8]
# On one GPU the two scopes are the same.
only:
  - {train.batch_scope: total}
  - {launch.processes: 2}
  - {launch.processes: 4}
  - {launch.processes: 8}
