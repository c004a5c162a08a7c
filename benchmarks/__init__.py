"""Benchmarks of fitline against other libraries (peers). The data is synthetic unless stated. Run with `make bench`."""
