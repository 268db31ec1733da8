"""`lifecycle`: ties the engine to the stages of a vLLM server."""
