"""The clients: one speaker, one update."""
