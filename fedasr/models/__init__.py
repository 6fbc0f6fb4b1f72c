"""Speech models: what an audit knows of one, and a file for each Hugging Face family."""
