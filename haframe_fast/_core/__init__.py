"""Helpers that know nothing of taxonomies or frames."""
