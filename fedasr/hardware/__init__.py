"""The machine that the work runs on: its device, its cores and its memory."""
