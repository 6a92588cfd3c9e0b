"""Running one experiment in several processes.

A single process is a group of one, so the training loop has no branch for it.
"""

# `--port-offset` counts from this port. It is defined here so that the command line can read it without
# importing torch.
BASE_PORT = 29600
