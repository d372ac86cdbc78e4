"""The layers that bring data into a net, and take it out. Importing this registers them."""

from . import annotated, dummy, hdf5, images, label_maps, memory  # noqa: F401
