# A directory of your own meshes, optionally with a subdirectory for each class.
#   train: cpg3d train --config fast data.path=shards/meshes
source: meshes
root: data/meshes
up: null  # such as +z. Default: that of the file's format, or else +y
front: null  # such as -y. Default: that of the file's format, or else +z
resolutions: [32, 64, 128]
views: 24
style: photo
out: shards/meshes
