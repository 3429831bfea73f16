# Runs each MatMul-BiasAdd-Relu on the ps tasks, a share of the batch on each:
#   python run.py 'passes.fuse_and_shard.rules=[embeddings,examples/dense_rules.yaml]'
rules:
  dense_layer:
    match:
      out: Relu(BiasAdd(product, bias) | AddV2(product, bias))
      product: MatMul(x, weights)
    where:
      product: {attrs: {transpose_a: false}}
      bias: {rank: 1}
    split: {x: row, weights: broadcast, bias: broadcast}
    merge: {out: concat}
