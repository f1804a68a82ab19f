"""The typed kernel builder, and a renderer for each language."""
