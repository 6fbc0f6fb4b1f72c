"""The curious server: what it reads off an update, and how it classifies that."""
