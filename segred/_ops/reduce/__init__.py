"""Sums, products, extremes and means over segments, and the gathers and row dots that are their transposes."""
