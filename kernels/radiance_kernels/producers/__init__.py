"""Norms, SiLU-mul and gates that also quantise their result for the next linear."""
