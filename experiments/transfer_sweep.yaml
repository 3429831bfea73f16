# How large a tensor, and how small a group of them, is worth packing.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      passes.fuse_transfers.max_bytes: 1024,65536,1048576
      passes.fuse_transfers.min_tensors: 2,8
