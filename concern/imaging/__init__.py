"""Pixels, pictures, drawing and geometry."""
