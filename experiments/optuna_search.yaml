# An Optuna search of the packing thresholds and pooling on the ps tasks. Needs the `optuna` extra.
# Every workload takes these settings, since none of them replaces a variable.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    direction: maximize
    n_trials: 16
    n_jobs: 1
    sampler:
      seed: 0
      n_startup_trials: 6
    params:
      passes.fuse_transfers.max_bytes: tag(log, int(interval(1024, 8388608)))
      passes.fuse_transfers.bucket_bytes: tag(log, int(interval(65536, 67108864)))
      passes.fuse_transfers.min_tensors: range(2, 8)
      passes.push_down.enabled: false,true
