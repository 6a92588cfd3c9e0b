"""`train.cuda_graph`: replaying a step's kernels without running its Python.

A replay is right only if the Python would have launched the same kernels and done nothing else. These files
find out whether that is so, and run the step eagerly where it is not. The results are bitwise identical
either way.

Each piece of work passes through three stages. It is *checked*: run eagerly, while labrig looks for anything
that a replay would leave out. Then it is *captured* into a graph, and from then on it is *replayed*.
"""
