"""Fingerprints of datasets: what a dataset contains, how that has changed, and what two datasets share."""
