# Tasks that are already running, or about to be: see docs/clusters.md.
kind: remote
strategy: parameter_server  # or mirrored: run the same command on every worker
spec: null      # {ps: [host:port, ...], worker: [...]}, slurm or kubernetes; null reads TF_CONFIG
workers: 1      # workers that step at once, each with its own copy of the graph
gpus: null      # GPUs on each worker; null is as many as the graph names
timeout_s: 120  # longest wait for a task to come up, or for one step
ps: null        # for a file that names no ps task; on slurm also how many tasks are ps (null is 2)
port: 2222      # slurm and kubernetes: the port that tasks serve on
labels:         # kubernetes: the label selector of each job's pods
  ps: job-name=ps
  worker: job-name=worker
op_libraries: []  # .so files of custom ops, which the run and each task load
