# One image for gateways and workers. From the repository's root:
#
#   docker build -f docker/Dockerfile -t aloft .

ARG BUILDER=docker.io/library/rust:1.95-bookworm
ARG BASE=docker.io/library/debian:bookworm-slim
# The stage that has /aloft. Name an image here to package a binary that is built already.
ARG BINARY=build

FROM $BUILDER AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/var/cache/cargo \
    CARGO_TARGET_DIR=/var/cache/cargo cargo build --release --locked --package aloft \
    && cp /var/cache/cargo/release/aloft /aloft

FROM $BINARY AS binary

FROM $BASE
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
