# How many tables should share an exchange on two mirrored workers, and what else should be joined.
defaults:
  - override /workload: criteo_tf2

cluster:
  strategy: mirrored
  workers: 2

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      passes.fuse_collectives.max_tables: 4,1024
      passes.fuse_collectives.sum_repeats: true,false
      passes.fuse_collectives.max_gathered_bytes: 0,2097152
