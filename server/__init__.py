"""The simulated federation, and the audits and trainings that run on it."""
