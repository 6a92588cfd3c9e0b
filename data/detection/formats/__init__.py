"""Readers for the formats of detection labels.

Each reader returns LabelledRegions. It does not stop at a bad record, but adds a message to a list of
problems, so that the user sees all the mistakes in a dataset at once.
"""
