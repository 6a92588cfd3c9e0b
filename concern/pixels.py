"""What the code that normalises images and the code that shows them must agree on."""

import numpy as np

# DB subtracts these RGB means from B, G and R. That is a slip, but its trained weights depend on it.
MEANS = np.array([122.67891434, 116.66876762, 104.00698793], dtype=np.float32)[:, None, None]
