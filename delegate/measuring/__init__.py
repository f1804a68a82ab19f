"""Runs whole models through the stock interpreter, to check answers and compare times."""
