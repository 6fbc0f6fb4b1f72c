"""Can the server read what was said, or pick it out of a list?"""
