enabled: true
threshold: 2          # fewest edges to or from one host that are worth a hub
