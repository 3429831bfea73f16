enabled: true
min_tables: 1                # fewest sparse gradients that are worth an exchange
max_tables: 1024             # most that share one
sum_repeats: true            # sum the rows of a repeated id where the update cannot tell
max_bucket_bytes: 16777216   # a larger bucket of dense gradients shares its all-reduce with nothing
max_gathered_bytes: 2097152  # dense sums smaller than this, over all replicas, ride with the exchange
