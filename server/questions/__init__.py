"""What the server tries to learn. A question alone holds the truth about the targets."""
