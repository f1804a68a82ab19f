"""Which nodes to take, and in which groups."""
