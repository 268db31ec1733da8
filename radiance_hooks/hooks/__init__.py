"""The bundled hooks: the only code that patches vLLM."""
