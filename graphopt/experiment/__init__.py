"""One run and its plain result: load, optimize, verify, time, explain. The ranking of a sweep."""
