"""Recording, comparing and reusing what a run was made from: its code, data, libraries and initial weights.

A "start" of a run is one launch of it: the first, or a resume. Each start has its own record.
"""
