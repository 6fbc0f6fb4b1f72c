"""Servers that cheat. They run only in fedasr's own simulation, against its simulated devices."""
