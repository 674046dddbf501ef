"""Kernels in C++ for the CPU. Each stands in for a formula in JAX, which takes over wherever it does not apply."""
