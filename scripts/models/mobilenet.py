"""Keras's MobileNet, with its batch normalisation. `scale` multiplies the batch."""

import keras
import tensorflow as tf
from common import seeded, v1

IMAGE, CLASSES = (32, 32, 3), 10


def build(scale=1, network="MobileNet", alpha=0.25):
    size = 8 * scale
    images = v1.placeholder(tf.float32, [None, *IMAGE], "images")
    labels = v1.placeholder(tf.int32, [None], "labels")
    model = getattr(keras.applications, network)(
        IMAGE, alpha=alpha, weights=None, classes=CLASSES, classifier_activation=None
    )
    graph = v1.get_default_graph()
    built = len(graph.get_operations())
    logits = model(images, training=True)
    # In a graph, nothing runs Keras's updates of the moving statistics unless the step does.
    updates = [op for op in graph.get_operations()[built:] if op.type.startswith("Assign")]
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
    train = tf.group(v1.train.MomentumOptimizer(0.001, 0.9).minimize(loss), updates)

    def batch(rng):
        return {images: rng.random((size, *IMAGE)), labels: rng.integers(0, CLASSES, size)}

    return [train, loss], seeded(batch)
