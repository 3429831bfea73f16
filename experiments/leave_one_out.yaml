# What each pass is worth: the whole pipeline, then each pass left out in turn.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      pipeline: >-
        [fuse_collectives,push_down,fuse_and_shard,fuse_updates,assign_streams,fuse_transfers,coalesce_control],
        [push_down,fuse_and_shard,fuse_updates,assign_streams,fuse_transfers,coalesce_control],
        [fuse_collectives,fuse_and_shard,fuse_updates,assign_streams,fuse_transfers,coalesce_control],
        [fuse_collectives,push_down,fuse_updates,assign_streams,fuse_transfers,coalesce_control],
        [fuse_collectives,push_down,fuse_and_shard,assign_streams,fuse_transfers,coalesce_control],
        [fuse_collectives,push_down,fuse_and_shard,fuse_updates,fuse_transfers,coalesce_control],
        [fuse_collectives,push_down,fuse_and_shard,fuse_updates,assign_streams,coalesce_control],
        [fuse_collectives,push_down,fuse_and_shard,fuse_updates,assign_streams,fuse_transfers]
