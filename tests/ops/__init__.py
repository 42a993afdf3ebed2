"""One call, from its input to the operators and autograd."""
