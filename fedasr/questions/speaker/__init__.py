"""Given two updates, can the server tell whether they are one person's?"""
