# A graph that your own job wrote. See docs/models.md.
name: file
path: null        # a .pb, .pbtxt, .meta or event file; a model folder or checkpoint; a SavedModel
fetches: []       # what one step runs; empty finds the train op
signatures: []    # those of a SavedModel that a step runs; empty takes serving_default
init: null        # ops that initialise the graph, in order; null finds them
checkpoint: null  # a checkpoint's prefix or folder, restored after the initialisers
batches: null     # an .npz of real feeds; null makes them up
batch: 32         # size of unknown dimensions in made-up feeds
seed: 0
