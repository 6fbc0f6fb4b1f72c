"""`fedasr train`: a federation that is run for its model, and audited on the way."""
