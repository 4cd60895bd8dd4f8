"""`lightning-det golden`: does the code still compute what it did, and if not, where first and by how much?"""
