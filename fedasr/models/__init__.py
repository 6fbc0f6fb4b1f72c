"""Hugging Face speech models, one file for each family."""
