"""Several processes running one experiment. A single process is a group of one, so the loop has no branch."""
