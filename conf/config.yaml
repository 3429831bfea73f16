# The command's settings. docs/configuration.md explains every key.
defaults:
  - optimizer
  - workload: criteo
  - cluster: local
  - other_defaults     # those in passes/, of plugins, and in graphopt/config/measuring.py
  - _self_
  - experiment: null   # a name from experiments/, or the path of a YAML file
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

mode: benchmark  # or optimize: rewrite the graph and run nothing
output: null     # a file or folder for the optimized graph

tracking:
  enabled: true
  uri: null      # null is MLFLOW_TRACKING_URI, else sqlite:///mlflow.db
  experiment: graphopt

hydra:
  output_subdir: null  # a run's folder gets the resolved config instead
  # The microseconds keep apart commands that start in the same second.
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S.%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S.%f}
