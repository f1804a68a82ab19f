"""Kernels that combine many elements: along an axis, along a row, or in a window."""
