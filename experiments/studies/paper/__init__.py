"""The experiments of the paper, as declarations on top of the audit."""
