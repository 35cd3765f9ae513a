"""The `tensorrt` backend: a plan that TensorRT or TensorRT-RTX builds from the decoder's ONNX graph."""
