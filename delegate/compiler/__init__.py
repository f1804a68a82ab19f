"""From a graph to an executable: the passes in their order, then lowering."""
