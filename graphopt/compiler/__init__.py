"""The driver: visits a graph and each function in it, runs the passes, and checks after each."""
