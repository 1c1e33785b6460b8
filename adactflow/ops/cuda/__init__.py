"""The CUDA backend of the operator, written in Triton."""
