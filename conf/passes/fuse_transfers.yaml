enabled: true
min_tensors: 2        # fewest tensors worth a pack
max_bytes: 1048576    # largest tensor that is packed
bucket_bytes: 8388608 # largest pack
cast: null            # bfloat16 or float16 on the wire; lossy
