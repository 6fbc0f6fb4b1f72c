"""Can a server that alters the model hear the voice itself?"""
