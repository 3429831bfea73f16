# A graph that your own function builds. See docs/models.md.
name: python
factory: null     # module:function, or path/to/file.py:function
args: {}          # its keyword arguments: +workload.args.scale=10
shard_bytes: null # for a factory that takes a strategy: split variables into parts at least this large
checkpoint: null  # a checkpoint's prefix or folder, restored after the initialisers
batches: null     # an .npz of real feeds; null takes the factory's, or makes them up
batch: 32         # size of unknown dimensions in made-up feeds
seed: 0
