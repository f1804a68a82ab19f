"""What real GPU compilers and arm64 cores make of our kernels, found without the hardware."""
