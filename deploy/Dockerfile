# One image for the Indexed Job and for Ray's nodes. From the root of the repository:
#
#   docker build -f deploy/Dockerfile -t trimnorm:0.2.0 .
#
# This file has not been built, and no real cluster has run it.
FROM python:3.12-slim

# Triton compiles its launchers with a C compiler. KubeRay's health probes may call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /opt/trimnorm/
COPY src /opt/trimnorm/src
# On Linux, torch's wheels bring CUDA 13 and Triton, and the node must have driver 580 or later.
# For an older driver, pass PyTorch's index for CUDA 12 as --build-arg TORCH_INDEX_URL=...
ARG TORCH_INDEX_URL
RUN if [ -n "$TORCH_INDEX_URL" ]; then \
        pip install --no-cache-dir --index-url "$TORCH_INDEX_URL" torch torchvision; \
    fi \
    && pip install --no-cache-dir "/opt/trimnorm[timm,detection,tensorboard,ray]" "ray[default]"

RUN useradd --create-home --uid 1000 trimnorm
USER 1000
WORKDIR /home/trimnorm
# GKE mounts the driver's libraries here, and leaves it to the image to look for them.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib
ENV PYTHONUNBUFFERED=1 RAY_USAGE_STATS_ENABLED=0
CMD ["trimnorm", "--help"]
