"""Decoders that run while a checkpoint loads."""
