"""CUDA and ROCm, whose APIs mirror each other. `device` is what they share."""
