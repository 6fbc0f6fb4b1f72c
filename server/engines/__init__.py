"""What carries a round's tasks to the devices: Flower, or calls in this process."""
