"""Measuring how far a quantized model is from its float self, and finding the cause."""
