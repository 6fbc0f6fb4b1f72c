"""The `flower` engine."""
