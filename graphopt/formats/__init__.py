"""GraphDef, MetaGraph, SavedModel and `tf.function`, to and from the one graph type."""
