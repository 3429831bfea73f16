enabled: true
min_bytes: 32768
