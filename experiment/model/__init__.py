"""Working with the user's model: calling it, picking its parameters and loading its weights."""
