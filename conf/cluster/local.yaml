# Tasks that the run starts on this machine, out of reach of other hosts.
kind: local
ps: 2           # ps tasks that a workload is built for; a graph file brings its own
workers: 1      # workers that step at once, each with its own copy of the graph
gpus: null      # GPUs on each worker; null is as many as the graph names
timeout_s: 120  # longest wait for a task to come up, or for one step
