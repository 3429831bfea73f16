# `criteo` as a tf.function under ParameterServerStrategy. See docs/tf2.md.
name: criteo_tf2
tables: 26
width: 16
row_scale: 1.0      # multiplies every table's row count
partitioned: true   # split each table over the ps tasks, or keep it whole
hidden: [256, 128, 64]
steps_per_call: 1   # more than one run in a tf.range loop, and are timed as one step
batch: 512
seed: 0
batches: null       # not for this workload, which reads a tf.data.Dataset
