"""The integer arithmetic of real runtimes: for each, a `Builder` whose steps give that runtime's bits."""
