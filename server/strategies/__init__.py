"""How the server gets from a round's mean update to the next W_g."""
