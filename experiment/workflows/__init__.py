"""One file for each thing that a user asks for, such as training. Each combines parts of other packages."""
