"""Ops that compute each result from one element of each input."""
