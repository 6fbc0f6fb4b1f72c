"""Studies that are made of audits and trainings."""
