# DVC decides which stages run; the store in .windtunnel/ decides which trials do.
stages:
  probe:
    cmd: python3 stages/probe.py
    always_changed: true # its output is stable, so later stages stay cached on the same hardware
    outs: [build/machine.json]

  plan:
    cmd: python3 stages/plan.py
    always_changed: true # it hashes your study, model and data files, which only params.yaml names
    deps: [build/machine.json]
    params:
      - params.yaml:
    outs: [build/plan.json, build/wanted-data.json, build/remeasured.json]

  download:
    cmd: python3 stages/download.py
    deps: [build/wanted-data.json, stages/download.py, src/windtunnel/data, src/windtunnel/models]
    outs: [build/data.json]

  # plan.json holds a digest of the training code. remeasured.json keeps DVC from restoring superseded trials.
  train:
    cmd: python3 stages/train.py
    deps:
      - build/plan.json
      - build/data.json
      - build/remeasured.json
      - stages/train.py
      - src/windtunnel/study
      - src/windtunnel/cli
    outs: [build/trials.json]

  profile:
    cmd: python3 stages/profile_steps.py
    deps:
      - build/plan.json
      - build/data.json
      - build/remeasured.json
      - build/trials.json
      - stages/profile_steps.py
      - src/windtunnel/study
      - src/windtunnel/cli
    outs: [build/profiles.json, results/traces]

  aggregate:
    cmd: python3 stages/aggregate.py
    deps:
      - build/plan.json
      - build/trials.json
      - build/profiles.json
      - stages/aggregate.py
      - src/windtunnel/config
      - src/windtunnel/study
    outs:
      - results/summary.json
      - results/trials.csv
      - results/curves.csv
      - results/trials
      - results/plan.json
      - results/profiles.json
      - results/claims.json
    metrics: [results/metrics.json]

  plot:
    cmd: python3 stages/plot.py
    deps:
      - results/summary.json
      - results/trials
      - results/plan.json
      - results/profiles.json
      - results/claims.json
      - stages/plot.py
      - src/windtunnel/study
      - src/windtunnel/report
      - src/windtunnel/tracking
    outs: [results/report.html, results/report.md, results/figures]

plots:
  - accuracy:
      template: stages/curves.vega.json
      x: epoch
      y: { results/curves.csv: accuracy }
      title: Accuracy by epoch
  - accuracy_by_time:
      template: stages/curves.vega.json
      x: seconds
      y: { results/curves.csv: accuracy }
      title: Accuracy by seconds since launch
  - loss:
      template: stages/curves.vega.json
      x: epoch
      y: { results/curves.csv: train_loss }
      title: Training loss by epoch
  - results/figures/verdicts.png
