"""Language models after training: going on from a prompt."""
