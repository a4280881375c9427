"""A model as plain data, and the file that holds it. Nothing here needs a framework."""
