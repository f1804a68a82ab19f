"""Ops that combine or compare the elements along an axis: sums, softmax, norms and top-k."""
