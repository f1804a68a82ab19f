"""Convolutions: as an implicit GEMM, by Winograd's algorithm, depthwise and transposed."""
