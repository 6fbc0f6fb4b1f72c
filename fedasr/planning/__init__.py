"""From a corpus to the plan of an audit: who takes part, and who is a shadow or a target."""
