"""Files: how they are named and written, and the store that caches updates."""
