"""One folder for each framework. In a checkout this file never runs, so it holds no code."""
