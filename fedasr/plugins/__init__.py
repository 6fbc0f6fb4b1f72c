"""Users' own attacks, defenses, models and servers, and how they are loaded."""
