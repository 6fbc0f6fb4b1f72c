"""The command line, the launcher, and the protocols built on the audit."""
