"""Graphs from native models. A backend's importer translates operations; all policy is here."""
