# The control-edge threshold, with Grappler's dependency optimizer on and off in both graphs.
# The pass runs alone, since the others leave it few control edges to work on.
pipeline: [coalesce_control]

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      timing.dependency_optimizer: true,false
      passes.coalesce_control.threshold: 2,8,64
