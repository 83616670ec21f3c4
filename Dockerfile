# Three images: `--target router`, `--target cpu`, and `cuda`, which is the default.
#
# As in TGI's image, the launcher serves port 80 and keeps models in /data. Any user can run them:
# libraries ask for HOME and USER, which a user who is not in /etc/passwd lacks.
# torchrun's shutdown timeout, 30 s by default, must outlast a shard's drain of 90 s.

FROM python:3.12-slim-bookworm AS slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --mode=1777 /data
ENV PATH=/opt/outrider/bin:$PATH HOME=/tmp USER=outrider \
    HF_HOME=/data PORT=80 OUTRIDER_DEFAULT_HOSTNAME=0.0.0.0 TORCH_ELASTIC_SHUTDOWN_TIMEOUT=100
WORKDIR /data
EXPOSE 80
ENTRYPOINT ["launcher"]

FROM slim AS router
RUN --mount=target=/src,readwrite /src/deploy/install.sh router /opt/outrider
ENV ONLY_RUN=router

FROM slim AS cpu-build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=target=/src,readwrite /src/deploy/install.sh cpu /opt/outrider

# The kernels run on the OpenMP library that torch brings.
FROM slim AS cpu
COPY --from=cpu-build /opt/outrider /opt/outrider

# The devel image has nvcc, and the C compiler that Triton needs when the server runs.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS cuda
RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --mode=1777 /data
# Code for 8.0 also runs on 8.6 and 8.9. The server reads the list too: on a GPU that is not in it,
# attention runs on our Triton kernels.
ARG FLASHINFER_CUDA_ARCH_LIST="8.0 9.0a"
RUN --mount=target=/src,readwrite /src/deploy/install.sh cuda /opt/outrider
ENV PATH=/opt/outrider/bin:$PATH HOME=/tmp USER=outrider \
    HF_HOME=/data PORT=80 OUTRIDER_DEFAULT_HOSTNAME=0.0.0.0 TORCH_ELASTIC_SHUTDOWN_TIMEOUT=100 \
    FLASHINFER_CUDA_ARCH_LIST=$FLASHINFER_CUDA_ARCH_LIST \
    FLASHINFER_WORKSPACE_BASE=/data TRITON_CACHE_DIR=/data/triton
WORKDIR /data
EXPOSE 80
ENTRYPOINT ["launcher"]
