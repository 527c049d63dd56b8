"""Reductions of Dask arrays, with the bits of the same call in memory.

Each chunk shrinks its terms as far as the arithmetic allows. Neighbouring chunks then merge in a tree, which also
deals the segments out to parts of about a chunk's size. A second tree sorts the parts' results into blocks.
"""
