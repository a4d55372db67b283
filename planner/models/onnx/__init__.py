"""ONNX models. Only `weights` can be imported without the onnx package."""
