"""An audit of what `PassiveAdversary` captured in a user's own app."""
