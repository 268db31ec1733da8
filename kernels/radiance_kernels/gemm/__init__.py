"""The GEMMs: one folder for each weight format, on one pipeline for Hopper cards."""
