"""The seam between the library and a framework: the contract, and how a backend is chosen."""
