# The passes, for the command and the library calls alike. Their own settings are in passes/.
prepare: [inline_calls, share_reads, drop_idle_reads, hoist_reads]  # before functions are visited
pipeline: [fuse_collectives, push_down, fuse_and_shard, fuse_updates, assign_streams, fuse_transfers, coalesce_control]
plugins: []  # files or modules that register passes of your own
dump: null   # a folder that gets the graph after each pass, for TensorBoard
bind_variables: true  # a scheduled function finds its variables by name, and is sent no handles
