"""The kernels of the drafter's output head."""
