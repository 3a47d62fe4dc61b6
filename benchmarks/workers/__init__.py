"""Programs that run in a contender's own environment, so they import only it and NumPy."""
