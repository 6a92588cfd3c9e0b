"""Image code that every task shares: decoding, normalising, cropping, drawing and polygon geometry."""
