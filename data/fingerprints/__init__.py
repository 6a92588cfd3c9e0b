"""Fingerprints of datasets: hashes that show whether the data has changed, and what two datasets share.

In the names of this package, a "key" is a 64-bit hash, and a "column" is a list or an array whose items are
hashed one by one.
"""
