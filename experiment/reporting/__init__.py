"""Reports and comparisons, made from run folders. Reading one imports no torch, so that both are quick."""
