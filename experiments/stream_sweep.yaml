# How many streams each GPU gets, and how ops are given to them.
defaults:
  - override /workload: towers

cluster:
  gpus: 2

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      # The slowest-changing key comes first: a new stream count needs new worker processes.
      passes.assign_streams.num_streams: 1,2,4
      passes.assign_streams.policy: marked,embedding,auto
