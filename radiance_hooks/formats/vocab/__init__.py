"""Vocabulary lists, and the texts from which they are built."""
