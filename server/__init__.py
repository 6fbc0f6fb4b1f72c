"""The honest federation, and the wiring of one audit."""
