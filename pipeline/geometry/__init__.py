"""Windows, grids and shapes. Plain numbers, no I/O."""
