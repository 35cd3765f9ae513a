"""The decoder's operations on an NVIDIA GPU, in the Triton language."""
