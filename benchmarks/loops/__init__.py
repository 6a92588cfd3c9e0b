"""One small training, written for each tool. Each module's `train(steps)` imports only its own tool."""
