# Criteo's click model: a table a categorical feature, 13 dense features, Adagrad.
name: criteo
tables: 26
width: 16
row_scale: 1.0      # multiplies every table's row count
partitioned: true   # split each table over the ps tasks, or keep it whole
hidden: [256, 128, 64]
batch: 512
seed: 0
batches: null       # an .npz of real feeds; null makes up Zipf ids
