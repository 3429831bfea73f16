enabled: true
num_shards: null      # split large tables into this many row ranges; null keeps the variables
min_bytes: 1048576    # smallest table that num_shards splits
merge_tables: false   # make one variable of a task's tables of one width and optimizer
dedup: true           # send each distinct id once
rules: [embeddings]   # names of files in conf/rules, or paths of your own
