"""What each command returns, and stores as `result.json`."""
