"""`ja.accelerate`, which rewrites the gathers and scatters of a traced function to our ops."""
