"""The options of an audit, for the command line, `flwr run` and Python alike."""
