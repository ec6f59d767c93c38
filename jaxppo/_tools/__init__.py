"""What works on runs from outside: loading, sweeps, plots and ONNX."""
