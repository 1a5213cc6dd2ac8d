"""CPU rendering: the rasterizer, training views, synthetic backgrounds, templates and previews."""
