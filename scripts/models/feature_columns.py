"""Every common kind of feature column, under Adam. `scale` multiplies the features."""

import tensorflow as tf
from common import bags, click_loss, clicks, mlp, seeded, v1, zipf

BATCH, ITEMS = 256, 2000
COUNTRIES = [str(code) for code in range(50)]
fc = v1.feature_column


def columns_of(group):
    price = fc.numeric_column(f"price_{group}")
    band = fc.bucketized_column(price, [0.1, 0.25, 0.5, 0.75, 0.9])
    country = fc.categorical_column_with_vocabulary_list(f"country_{group}", COUNTRIES)
    query = fc.categorical_column_with_hash_bucket(f"query_{group}", 5000)
    item = fc.categorical_column_with_identity(f"item_{group}", ITEMS)
    viewed = fc.categorical_column_with_identity(f"viewed_{group}", ITEMS)
    return [
        price,
        fc.indicator_column(band),
        fc.embedding_column(country, 4),
        fc.embedding_column(query, 16, combiner="sqrtn"),
        fc.embedding_column(fc.crossed_column([band, country], 500), 8),
        *fc.shared_embedding_columns([item, viewed], 16),
    ]


def build(ps, scale=1):
    groups = range(2 * scale)
    labels = v1.placeholder(tf.float32, [None, 1], "labels")
    features = {}
    for group in groups:
        kinds = {"price": tf.float32, "country": tf.string, "query": tf.string, "item": tf.int64}
        for name, dtype in kinds.items():
            features[f"{name}_{group}"] = v1.placeholder(dtype, [None, 1], f"{name}_{group}")
        features[f"viewed_{group}"] = v1.sparse_placeholder(tf.int64, [None, None])
    with v1.variable_scope("input", partitioner=v1.fixed_size_partitioner(ps)):
        bottom = fc.input_layer(features, [c for group in groups for c in columns_of(group)])
    loss = click_loss(labels, mlp(bottom, [128, 64]))
    train = v1.train.AdamOptimizer().minimize(loss)

    def batch(rng):
        feed = {labels: clicks(rng, BATCH)}
        for group in groups:
            values = {
                "price": rng.random((BATCH, 1)),
                "country": zipf(rng, len(COUNTRIES), (BATCH, 1)).astype("S"),
                "query": zipf(rng, 100_000, (BATCH, 1)).astype("S"),
                "item": zipf(rng, ITEMS, (BATCH, 1)),
                "viewed": bags(rng, ITEMS, BATCH, 10),
            }
            feed.update({features[f"{name}_{group}"]: value for name, value in values.items()})
        return feed

    return [train, loss], seeded(batch)
