"""The built-in defenses, one file for each kind."""
