"""Scoring attacks. This is the only place where predictions meet the targets' labels."""
