"""Weights that a cheating server sends so that a simulated device's update carries its sound."""
