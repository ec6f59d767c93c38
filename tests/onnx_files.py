"""Runs an exported policy."""

import sys

from onnx import reference


def session_for(path):
    """ONNX Runtime, or ONNX's own evaluator on a Python for which that has no wheel."""
    if sys.version_info >= (3, 15):
        return reference.ReferenceEvaluator(str(path))
    import onnxruntime

    return onnxruntime.InferenceSession(path)
