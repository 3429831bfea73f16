enabled: true
min_bytes: 131072
trust_accumulators: false
