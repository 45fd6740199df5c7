# Adds the libraries of CUDA and cuDNN to the CPU image. The driver comes from the host.
# Build that image first, and then: docker build -f deploy/cuda.Dockerfile -t attnpolicy:cuda deploy
ARG BASE=attnpolicy
FROM ${BASE}
USER 0
RUN pip install --no-cache-dir 'onnxruntime-gpu[cuda,cudnn]'
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
CMD ["serve", "pong", "--device", "cuda", "--listen", "0.0.0.0:50051", "--token-file", "/run/secrets/token", \
     "--tls-cert", "/run/secrets/tls.crt", "--tls-key", "/run/secrets/tls.key"]
