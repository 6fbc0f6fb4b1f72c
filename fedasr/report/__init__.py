"""Results for people: in the terminal, as a page, and as figures and tables."""
