"""`fedasr doctor`: does this installation train, and how fast?"""
