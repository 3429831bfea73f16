# An Optuna search of the packing thresholds and table merging. Needs the `optuna` extra.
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
      passes.fuse_and_shard.merge_tables: false,true
