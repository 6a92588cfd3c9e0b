"""Running one experiment in several processes.

A single process is a group of one, so the training loop has no branch for it.
"""

# `--port-offset` counts from this port. It is defined here, so that the command line needs no torch to know
# it.
BASE_PORT = 29600
