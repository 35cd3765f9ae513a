# trtkit on NVIDIA's TensorRT-LLM image, whose torch, transformers, ModelOpt and NumPy it keeps.
FROM nvcr.io/nvidia/tensorrt-llm/release:1.2.1

COPY . /opt/trtkit
RUN pip install --no-cache-dir /opt/trtkit pytest hypothesis pytest-xdist

# Mount a volume here to keep downloads and engines.
ENV TRTKIT_HOME=/cache/trtkit HF_HOME=/cache/huggingface
WORKDIR /work
CMD ["trtkit", "doctor"]
