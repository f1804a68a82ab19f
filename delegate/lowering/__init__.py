"""Turns a graph with known shapes into a plan of kernel launches."""
