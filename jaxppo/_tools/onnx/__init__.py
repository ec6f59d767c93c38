"""Writes an agent as an ONNX graph."""

from jaxppo._tools.onnx.export import export_onnx
