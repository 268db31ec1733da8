"""Expand an NVFP4 PLE n-gram table to BF16 where vLLM cannot keep it packed."""
