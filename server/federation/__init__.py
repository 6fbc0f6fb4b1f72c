"""The one loop over rounds, and what travels in it."""
