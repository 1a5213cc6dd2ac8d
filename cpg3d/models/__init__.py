"""The model, with one module for each part, and its losses.

In shapes, B is the batch size, P the number of priors, S the image size, N the grid resolution and F the feature width.
"""
