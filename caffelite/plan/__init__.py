"""From layers to launches: the graph, engine selection, binding and replay. Internal."""
