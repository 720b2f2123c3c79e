"""ONNX, for ONNX Runtime and OpenVINO: the traced graph, with operators that read the codes."""

from .exporter import OnnxExporter

EXPORTER = OnnxExporter
