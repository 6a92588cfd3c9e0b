"""Finding good settings: sweeps, searches and the two finders."""
