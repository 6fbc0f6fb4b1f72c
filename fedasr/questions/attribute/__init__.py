"""Can the server tell which class a speaker is in, such as their gender?"""
