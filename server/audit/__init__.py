"""An audit of a simulated federation, from its options to its result."""
