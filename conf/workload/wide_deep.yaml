# Wide and deep on feature columns (hashed, crossed, multi-hot, weighted), with Ftrl and Adagrad.
name: wide_deep
tables: 12
width: 16
row_scale: 1.0      # multiplies every table's row count
partitioned: true   # split each table over the ps tasks, or keep it whole
hidden: [128, 64]
batch: 256
seed: 0
batches: null       # an .npz of real feeds; null makes up Zipf ids
