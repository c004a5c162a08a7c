"""Iterative solvers: active set, gradient descent, M- and S-estimation, and interior point."""
