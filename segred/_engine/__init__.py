"""What the public functions ask of a backend: group, then fold.

    out[panel, s] = finish(fold(weights[panel, i] * data[panel, indices[i]] for i in order[offsets[s]:offsets[s + 1]]))

The records here go to kernels as they are, each array arriving as a pointer to its first element.
"""
