"""Reading features from vector files and tables of points."""
