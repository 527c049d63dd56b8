"""Scatters into an existing array, and the gathers along an axis that are their transposes."""
