"""Text recognition after training: reading lines, and exporting."""
