"""Defenses, each priced in word error rate."""
