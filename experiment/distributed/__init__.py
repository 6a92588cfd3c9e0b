"""Several processes running one experiment. A single process is a group of one, so the loop has no branch."""

BASE_PORT = 29600  # --port-offset counts from it; here, so that the command line needs no torch to know it
