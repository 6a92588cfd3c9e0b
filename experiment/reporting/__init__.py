"""Reports and comparisons, made from run folders. They are quick, since reading a run imports no torch."""
