"""The native kernels under AddressSanitizer and UndefinedBehaviorSanitizer."""
