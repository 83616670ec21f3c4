# The devel image has nvcc, with which flashinfer compiles its kernels on the first start.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/outrider
ENV PATH=/opt/outrider/bin:$PATH

WORKDIR /src
COPY . .
RUN pip install --no-cache-dir '.[cuda]'

# As in TGI's image. Models and compiled kernels both go to /data.
WORKDIR /data
ENV HF_HOME=/data FLASHINFER_WORKSPACE_BASE=/data TRITON_CACHE_DIR=/data/triton PORT=80
EXPOSE 80
# A flag, because container runtimes set HOSTNAME to the container's name.
ENTRYPOINT ["launcher", "--hostname", "0.0.0.0"]
