"""GEMMs in which each group of tokens has an expert of its own."""
