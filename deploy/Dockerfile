# One image for the Indexed Job and for Ray's nodes. From the root of the repository:
#
#   docker build -f deploy/Dockerfile -t trimnorm:0.1.0 .
#
# This file has not been built, and no real cluster has run it.
FROM python:3.12-slim

# Triton compiles its launchers with a C compiler. KubeRay's health probes may call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /opt/trimnorm/
COPY src /opt/trimnorm/src
# On Linux, torch's wheels bring CUDA and Triton; the node supplies only the driver.
RUN pip install --no-cache-dir "/opt/trimnorm[timm,detection,tensorboard,ray]" "ray[default]"

RUN useradd --create-home --uid 1000 trimnorm
USER 1000
WORKDIR /home/trimnorm
ENV PYTHONUNBUFFERED=1 RAY_USAGE_STATS_ENABLED=0
CMD ["trimnorm", "--help"]
