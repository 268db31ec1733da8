"""The bundled hooks, one package or module each. None imports another."""
