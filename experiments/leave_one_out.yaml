# What each pass is worth: the whole pipeline, then each pass left out in turn.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      pipeline: >-
        [push_down,fuse_and_shard,assign_streams,fuse_transfers,coalesce_control],
        [fuse_and_shard,assign_streams,fuse_transfers,coalesce_control],
        [push_down,assign_streams,fuse_transfers,coalesce_control],
        [push_down,fuse_and_shard,fuse_transfers,coalesce_control],
        [push_down,fuse_and_shard,assign_streams,coalesce_control],
        [push_down,fuse_and_shard,assign_streams,fuse_transfers]
