"""Caffe's schema and files. Only `caffe_pb2` is public."""

from . import caffe_pb2

__all__ = ["caffe_pb2"]
