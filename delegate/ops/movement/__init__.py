"""Ops that move, repeat or pick elements, and those that deal in shapes."""
