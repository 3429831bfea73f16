"""The graph type on networkx, its safe edits, and facts about ops."""
