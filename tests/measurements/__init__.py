"""Scripts that measure the figures in the docs. Tests run them at a small size."""
