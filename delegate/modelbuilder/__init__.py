"""Writes small .tflite files, for tests and the smoke check. It imports no interpreter."""

from delegate.modelbuilder.builder import ModelBuilder, SubgraphBuilder

__all__ = ["ModelBuilder", "SubgraphBuilder"]
