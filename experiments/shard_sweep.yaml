# Into how many row ranges to split the large tables, over four ps tasks.
cluster:
  ps: 4

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      passes.fuse_and_shard.num_shards: null,2,4,8
