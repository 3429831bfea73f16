enabled: true
num_streams: 1        # streams on each GPU
policy: marked        # marked, embedding or auto
trace: null           # a step trace with measured op times, for the auto policy
