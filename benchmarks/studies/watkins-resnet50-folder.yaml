# The study of this name, with its brief scale sized for the 25,600 JPEGs of benchmarks/made_up.py.
extends: watkins-resnet50-folder
notes:
  - >-
    At brief scale the wait for the first batch is up to a tenth of an epoch with eight workers at batch 256, so those
    rates are that much lower than in a long run.
scales:
  brief:
    base: {data.holdout: 0.0, data.fraction: 1.0}
    exceptions:  # a single worker sets the pace from the first batch on, and is slow
      - {of: {train.num_workers: 1}, data.fraction: 0.2}  # 5,120 images
