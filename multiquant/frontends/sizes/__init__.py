"""Finding the input sizes at which a traced graph is right."""
