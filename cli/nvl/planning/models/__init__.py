"""Formulas for a design's capacity and network."""
