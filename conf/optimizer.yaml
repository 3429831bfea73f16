# The passes and their settings, for the command and the library calls alike.
pipeline: [push_down, fuse_and_shard, assign_streams, fuse_transfers, coalesce_control]

passes:
  push_down:
    enabled: true
  fuse_and_shard:
    enabled: true
    num_shards: null      # split large tables into this many row ranges; null keeps the variables
    min_bytes: 1048576    # smallest table that num_shards splits
    merge_tables: false   # make one variable of a task's tables of one width and optimizer
    dedup: true           # send each distinct id once
    rules: [embeddings]   # names of files in conf/rules, or paths of your own
  assign_streams:
    enabled: true
    num_streams: 1        # streams on each GPU
    policy: marked        # marked, embedding or auto
    trace: null           # a step trace with measured op times, for the auto policy
  fuse_transfers:
    enabled: true
    min_tensors: 2        # fewest tensors worth a pack
    max_bytes: 1048576    # largest tensor that is packed
    bucket_bytes: 8388608 # largest pack
    cast: null            # bfloat16 or float16 on the wire; lossy
  coalesce_control:
    enabled: true
    threshold: 2          # fewest edges to or from one host that are worth a hub
