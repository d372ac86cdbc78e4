"""Databases, images, list files and the prefetching that the data layers and converters stand on. Internal."""
