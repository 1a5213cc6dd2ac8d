# Furniture, ModelNet10 and ShapeNet's furniture: few views of many shapes. Two of them are for research only.
#   make furniture-large MODELNET=DIR SHAPENET=DIR
# Override a key as in sources.shapenet.views=6, and omit a source as in sources.shapenet=null
out: shards/furniture-large
retriever: {match: true, folds: 3}
sources:
  furniture:
    source: meshes
    root: data/furniture/meshes  # `make data/furniture` builds it
    split: data/furniture/split.json
    views: 8
    weight: 4  # only these shapes have their own textures
    licence: >-
      Furniture: Sweet Home 3D's models by eTeks, Scopia, Andrew Kator & Jennifer Legaz, Reallusion and Blend Swap's
      authors, under CC0 or CC BY 3.0. Sharing a shape or a picture of one requires credit to its author.
  modelnet10:
    source: meshes
    root: data/ModelNet10  # holds CLASS/train and CLASS/test
    up: +z
    front: -x
    class_front: [bed=-y, chair=-y, toilet=-y]
    rename_classes: [bathtub=sanitary, toilet=sanitary, desk=table, dresser=cabinet, night_stand=cabinet, monitor=appliance]
    max_shapes_per_class: 400
    class_max_shapes: [chair=700, bathtub=60, monitor=60, toilet=60, dresser=200, night_stand=200]
    views: 2
    templates: false  # they serve only matching, and take three times the backbone passes of these views
    exclude: null  # near_ikea.txt, for a valid score on IKEA's photos
    licence: >-
      ModelNet10 (Wu et al., 2015): for academic research only. The models' authors hold their copyrights.
  shapenet:
    source: voxels
    root: data/ShapeNet/ShapeNetVox32
    classes: [chair, table, sofa, bench, cabinet, lamp]
    rename_classes: [bench=seat]
    max_shapes_per_class: 250
    class_max_shapes: [chair=1800, table=1600, cabinet=600]
    held_out: 0.06
    views: 2
    exclude: null  # photographed_chairs.txt, for a valid score on the photos of ShapeNet's chairs
    licence: >-
      ShapeNet (Chang et al., 2015), voxelized by Choy et al. (2016): for non-commercial research and education only,
      under ShapeNet's terms of use.
