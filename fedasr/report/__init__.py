"""What any result is shown with: pages, figures, tables and the terminal."""
