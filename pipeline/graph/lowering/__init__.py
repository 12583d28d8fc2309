"""Passes that write the operators which TensorRT lacks, or gets wrong, in terms of those that it has."""
