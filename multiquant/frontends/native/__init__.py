"""Importing native models as graphs. Each backend's importer only translates ops; the shared logic is here."""
