"""The benchmarks and experiments."""
