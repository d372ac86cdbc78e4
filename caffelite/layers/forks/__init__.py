"""Layers from forks of Caffe that published models use. Importing this registers them."""
