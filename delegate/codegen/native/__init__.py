"""Native code besides kernels: the runtime library of CPU executables, and LLVM to compile it."""
