"""TFLite's C interface, through ctypes. Nothing here imports an interpreter."""
