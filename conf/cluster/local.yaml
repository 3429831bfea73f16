# Tasks that the run starts on this machine, out of reach of other hosts.
kind: local
strategy: parameter_server  # or mirrored, for a tf.function or a Keras model
ps: null        # ps tasks; null is 2 for a model that is built, and none for a file that names none
workers: 1      # workers that step at once, each with its own copy of the graph
gpus: null      # GPUs on each worker; null is as many as the graph names
timeout_s: 120  # longest wait for a task to come up, or for one step
op_libraries: []  # .so files of custom ops, which the run and each task load
