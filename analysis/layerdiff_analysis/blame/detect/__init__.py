"""Independent tests of whether a tensor has more error than was predicted."""
