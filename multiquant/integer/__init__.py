"""From a graph to a program of integers, and its interpreter. Nothing here needs a framework."""
