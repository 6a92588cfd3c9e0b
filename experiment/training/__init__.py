"""The training loop, the Trainer that users subclass, and the parts of a step."""
