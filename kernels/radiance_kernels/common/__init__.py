"""What all kernels share: argument checks, launching, and which cards can run them."""
