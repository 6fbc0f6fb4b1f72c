"""The benchmark: what an update costs in our engines, and in the ways one would do without them."""
