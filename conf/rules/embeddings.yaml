# Embedding lookups and their sparse updates. The format is described in docs/rules.md.
# Earlier rules claim their nodes first.
rules:
  # Bags that are summed beside their table, as push_down leaves them.
  pooled_lookup:
    match:
      pooled: UnsortedSegmentSum(Mul(rows, weights) | rows, segments, bags)
      rows: &gather ResourceGather(table, ids) | GatherV2(table, ids, 0) | Gather(table, ids)
    where:
      pooled: {beside: table}
      rows: {attrs: {batch_dims: 0}}
      ids: {rank: 1}
      weights: {rank: 2}
    split: {table: table, ids: id, weights: row, segments: row, bags: broadcast}
    merge: {pooled: sum}

  lookup:
    match:
      rows: *gather
    where:
      rows: {attrs: {batch_dims: 0}}
    split: {table: table, ids: id}
    merge: {rows: stitch}
    dedup: true

  # Optimizers such as Adagrad, Ftrl, Momentum and Adam first sum the gradients of equal ids.
  summed_gradient:
    match:
      total: UnsortedSegmentSum(values, unique[1], count)
      unique: Unique(ids)
      count: StridedSlice(Shape(unique), [0], [1], [1]) | Size(unique)
    where:
      unique: {indexes: table}
    split: {table: table, ids: id, values: row}
    dedup: true
    yields: {unique: ids, total: values}

  # Keras 3's momentum scales the rows beside the table, and then makes them dense.
  scaled_gradient:
    match:
      dense: UnsortedSegmentSum(scaled, ids, rows)
      scaled: Mul(values, rate) | Mul(rate, values)
    where:
      dense: {fills: table}
      scaled: {beside: dense}
      rate: {rank: 0}
    split: {table: table, ids: id, values: row, rate: broadcast, rows: broadcast}
    dedup: true

  # A penalty on a table makes its gradient dense, which push_down does beside the table.
  dense_gradient:
    match:
      dense: UnsortedSegmentSum(values, ids, rows)
    where:
      dense: {fills: table}
    split: {table: table, ids: id, values: row, rows: broadcast}
    dedup: true

  # SGD adds each gradient by itself, so adding their sum does the same.
  additive_update:
    match:
      update: >-
        ResourceScatterAdd(table, ids, change) | ResourceScatterSub(table, ids, change)
        | ScatterAdd(table, ids, change) | ScatterSub(table, ids, change)
      change: Neg(Mul(values, rate)) | Mul(signed, rate) | Mul(rate, signed) | signed
      signed: Neg(values) | values
    where:
      rate: {rank: 0}
    split: {table: table, ids: id, values: row, rate: broadcast}
    dedup: true
