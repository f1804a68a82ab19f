"""Turns the record of how weights were packed into recipes, which a library follows as it loads."""
