"""Ops that sum products of inputs and weights: convolutions, dense layers and matmul."""
