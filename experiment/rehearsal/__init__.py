"""`labrig check --rehearse`: three dry runs that show whether a run repeats and resumes with the same bits.

The *straight* run takes a few steps. The *stopped* run takes the first of them again and is stopped, and the
*resumed* run goes on from its checkpoint. Each is the real training loop, in a process of its own.
"""
