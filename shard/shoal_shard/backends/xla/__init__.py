"""The XLA back end, on JAX. Nothing outside this folder imports JAX."""
