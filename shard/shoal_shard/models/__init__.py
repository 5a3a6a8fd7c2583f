"""Model architectures, the layers that they share, and loading them from a checkpoint."""
