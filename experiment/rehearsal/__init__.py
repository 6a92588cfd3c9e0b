"""`labrig check --rehearse`: a few steps straight, and the same steps stopped and resumed."""
