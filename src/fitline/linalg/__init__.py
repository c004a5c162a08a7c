"""Gram kernels, factorizations and extended-precision arithmetic on NumPy arrays."""
