"""Splits, metrics and tests, with uncertainty that counts speakers."""
