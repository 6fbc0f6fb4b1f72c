"""Local training, for clients and shadows alike."""
