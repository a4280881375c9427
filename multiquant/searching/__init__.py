"""`search`: choosing the bits of each layer for a size or an accuracy."""
