"""Where Flower's records meet tensors."""
