# An image for gateways and workers on CPUs, one for workers that run vLLM on GPUs, and one for aloft's own engine on GPUs.
# From the repository's root:
#
#   docker build -f docker/Dockerfile -t aloft:0.1.0 .
#   docker build -f docker/Dockerfile -t aloft:0.1.0-vllm --build-arg DEVICE=vllm .
#   docker build -f docker/Dockerfile -t aloft:0.1.0-cuda --build-arg DEVICE=cuda .
#
# Debian 12's buildah skips a stage that only a default names: give it DEVICE=cpu and BINARY=build-cpu, or their other forms.

ARG DEVICE=cpu
ARG RUST=docker.io/library/rust:1.95-bookworm
ARG DEBIAN=docker.io/library/debian:bookworm-slim
ARG CUDA_TOOLKIT=docker.io/nvidia/cuda:13.0.1-devel-ubuntu24.04
ARG CUDA_RUNTIME=docker.io/nvidia/cuda:13.0.1-runtime-ubuntu24.04
# The release that aloft supports. Nothing has been built on this image: the test uses a stand-in for it.
ARG VLLM=docker.io/vllm/vllm-openai:v0.32.0
# The stage that has /aloft. Name an image here to package a binary that is built already.
ARG BINARY=build-$DEVICE

FROM $RUST AS rust

FROM rust AS build-cpu
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/var/cache/cargo \
    CARGO_TARGET_DIR=/var/cache/cargo cargo build --profile dist --locked --package aloft \
    && cp /var/cache/cargo/dist/aloft /aloft

# vLLM does the computing, and the worker finds the GPUs with nvidia-smi.
FROM build-cpu AS build-vllm

FROM $CUDA_TOOLKIT AS build-cuda
# The oldest card that candle's own kernels are to run on. A T4 needs 75.
ARG CUDA_COMPUTE_CAP=80
ENV RUSTUP_HOME=/usr/local/rustup CARGO_HOME=/usr/local/cargo PATH=/usr/local/cargo/bin:$PATH
COPY --from=rust /usr/local/rustup /usr/local/rustup
COPY --from=rust /usr/local/cargo /usr/local/cargo
RUN apt-get update && apt-get install --yes --no-install-recommends build-essential ca-certificates
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/var/cache/cargo-cuda \
    CARGO_TARGET_DIR=/var/cache/cargo-cuda cargo build --profile dist --locked --package aloft --features cuda \
    && cp /var/cache/cargo-cuda/dist/aloft /aloft

FROM $BINARY AS binary

FROM $DEBIAN AS base-cpu
FROM $CUDA_RUNTIME AS base-cuda
FROM $VLLM AS base-vllm
RUN apt-get update && apt-get install --yes --no-install-recommends tini && rm -rf /var/lib/apt/lists/*

FROM base-$DEVICE AS common
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 aloft && useradd --uid 10001 --gid 10001 --create-home --home-dir /var/lib/aloft aloft
COPY --from=binary /aloft /usr/local/bin/aloft
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /var/lib/aloft
ENV HOME=/var/lib/aloft ALOFT_HEALTH_FILE=/tmp/aloft-health
EXPOSE 8080
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["aloft", "health"]
ENTRYPOINT ["aloft"]
CMD ["serve", "--listen", "0.0.0.0:8080", "--require-keys"]

FROM common AS image-cpu
FROM common AS image-cuda

FROM common AS image-vllm
# This fails the build if the base's glibc is too old for the program.
RUN aloft --version
# When an engine dies, its children are orphans, which only an init reaps.
ENTRYPOINT ["tini", "-s", "--", "aloft"]
CMD ["serve", "--listen", "0.0.0.0:8080", "--require-keys"]

FROM image-$DEVICE
