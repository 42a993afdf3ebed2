"""The back ends and their kernels."""
