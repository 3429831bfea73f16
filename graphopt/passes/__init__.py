"""The passes. Each is a function of a graph, its own config and its report, and edits the graph."""
