"""A folder for each kind of data, which is found by the kind's name.

Its encoding.py turns inputs into arrays, without torch. Its learning.py has the networks and how to train them.
"""
