"""Ops on images and on a detector's boxes, other than convolutions."""
