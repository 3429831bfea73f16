# The click model from Keras 3 Embedding and Dense layers, with SGD.
name: keras_tables
tables: 26
width: 16
row_scale: 1.0      # multiplies every table's row count
partitioned: false  # split each table over the ps tasks, or keep it whole
hidden: [256, 128, 64]
batch: 512
seed: 0
batches: null       # an .npz of real feeds; null makes up Zipf ids
