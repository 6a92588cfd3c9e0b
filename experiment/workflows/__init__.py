"""One file for each thing that a user asks for. They put the parts from the other folders together."""
