"""What to ship: the cheapest recipe with a proof, priced at the size of a deployment."""
