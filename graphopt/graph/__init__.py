"""The one graph type, its safe edits, and the analyses that the passes share."""
