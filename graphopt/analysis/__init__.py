"""Questions about a graph, each answered once and cached until the next edit."""
