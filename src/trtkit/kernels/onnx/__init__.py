"""The decoder's operations as one FP16 ONNX graph, which TensorRT builds and onnxruntime runs."""
