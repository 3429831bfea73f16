# How TensorFlow's own code routes ids to a partitioned table. Matches of a rule on the parts are
# fused into one unit where they fit these forms, which is then routed afresh. Always loaded.
mod:
  match:
    share: DynamicPartition(FloorDiv(ids, divisor), assignment)[part]
    assignment: Cast(FloorMod(ids, divisor)) | FloorMod(ids, divisor)
  where:
    divisor: {value: parts}

range:
  match:
    share: DynamicPartition(local, assignment)[part]
    assignment: Cast(owner) | owner
    owner: Maximum(FloorDiv(ids, large), FloorDiv(Sub(ids, extra), small))
    local: Select(in_large, of_large, of_small) | SelectV2(in_large, of_large, of_small)
    in_large: Less(owner, extra)
    of_large: FloorMod(ids, large)
    of_small: FloorMod(Sub(ids, extra), small)
  where:
    small: {value: rows // parts}
    large: {value: rows // parts + 1}
    extra: {value: rows % parts}

stitch:
  match:
    merged: ParallelDynamicStitch(*positions, *share) | DynamicStitch(*positions, *share)
    positions: &positions DynamicPartition(Range(0, _, 1), assignment)[part]

# A stitch's gradient, without its mask.
row:
  match:
    share: GatherV2(values, positions, 0)
    positions: *positions
