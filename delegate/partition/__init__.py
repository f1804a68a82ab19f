"""Decides which nodes to take, and in which groups."""
