"""The code in the README, the docs and the examples."""
