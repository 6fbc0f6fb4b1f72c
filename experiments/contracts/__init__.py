"""What every attack, defense and model must do, built in or a user's own."""
