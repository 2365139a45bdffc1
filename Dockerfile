# docker build --target cuda -t attnd:cuda .       the daemon, for NVIDIA GPUs; the default
# docker build --target cpu -t attnd:cpu .         the daemon, without the CUDA back end
# docker build --target worker -t attnd:worker .   with PyTorch, transformers and the Python package
# docker build --target vllm --build-arg FRAMEWORK=vllm==0.36.0 -t attnd:vllm .   with vLLM too
#
# `--build-arg WORKER_BASE=cpu` builds the worker on the cpu image. docs/operations.md says how to run
# the images, and docs/tested.md how far they have been tested.
#
# No version is pinned here: Debian removes superseded ones, and pyproject.toml bounds Python's.
# hadolint global ignore=DL3008,DL3013

# The image that the worker is built on: cuda or cpu.
ARG WORKER_BASE=cuda

FROM debian:bookworm-slim AS compilers
RUN apt-get update \
 && apt-get install --yes --no-install-recommends \
      cmake g++ ninja-build pkg-config protobuf-c-compiler \
      libmicrohttpd-dev libprotobuf-c-dev libssl-dev libuv1-dev libxxhash-dev \
 && rm -rf /var/lib/apt/lists/*

FROM debian:bookworm-slim AS python
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates python3-venv \
 && rm -rf /var/lib/apt/lists/* \
 && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

# NVIDIA's own wheels have all that the build needs, without the gigabytes of its devel image.
FROM python AS toolkit
RUN pip install --no-cache-dir --no-deps --target /opt \
      nvidia-cuda-nvcc==13.0.88 nvidia-cuda-crt==13.0.88 nvidia-nvvm==13.0.88 \
      nvidia-cuda-cccl==13.0.85 nvidia-cuda-runtime==13.0.96 nvidia-nccl-cu13==2.28.9

FROM compilers AS build-cpu
ARG CMAKE_OPTIONS
WORKDIR /src
COPY . .
# hadolint ignore=SC2086
RUN cmake -B build -G Ninja -DATTND_CUDA=OFF $CMAKE_OPTIONS \
 && cmake --build build \
 && cmake --install build --prefix /out

FROM compilers AS build-cuda
COPY --from=toolkit /opt/nvidia/cu13 /usr/local/cuda
COPY --from=toolkit /opt/nvidia/nccl/include /usr/local/cuda/include
# Such as -DATTND_CUDA_ARCHITECTURES=90, which builds faster.
ARG CMAKE_OPTIONS
WORKDIR /src
COPY . .
# hadolint ignore=SC2086
RUN cmake -B build -G Ninja -DATTND_CUDA=ON $CMAKE_OPTIONS \
 && cmake --build build \
 && cmake --install build --prefix /out

FROM debian:bookworm-slim AS runtime
RUN apt-get update \
 && apt-get install --yes --no-install-recommends \
      curl tini libmicrohttpd12 libprotobuf-c1 libssl3 libuv1 \
 && rm -rf /var/lib/apt/lists/* \
 && groupadd --gid 10001 attnd \
 && useradd --uid 10001 --gid attnd --home-dir /var/lib/attnd --no-log-init attnd \
 && install -d -o attnd -g attnd /run/attnd /var/lib/attnd
ENV ATTND_ADDRESS=unix:/run/attnd/attnd.sock ATTND_HTTP_LISTEN=tcp:0.0.0.0:9477
# Named sequences are saved here, whichever user runs the image, and also on a read-only root.
ENV STATE_DIRECTORY=/var/lib/attnd
VOLUME /var/lib/attnd
EXPOSE 9477
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m \
  CMD ["curl", "--fail", "--silent", "--noproxy", "*", "http://127.0.0.1:9477/readyz"]
# A daemon that is stuck in the driver ends itself with SIGALRM, which process 1 would ignore.
ENTRYPOINT ["tini", "--", "attnd"]
CMD ["serve"]

FROM runtime AS cpu
COPY --from=build-cpu /out /usr/local
RUN ldconfig
USER 10001:10001

FROM runtime AS cuda
# NCCL loads these if there is an InfiniBand or RoCE adapter.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ibverbs-providers libibverbs1 \
 && rm -rf /var/lib/apt/lists/*
COPY --from=toolkit /opt/nvidia/nccl/lib/libnccl.so.2 /usr/local/lib/
COPY --from=build-cuda /out /usr/local
RUN ldconfig
# The container runtime brings the driver. NVIDIA_VISIBLE_DEVICES is left for it to set: `all` here
# would give every GPU of a node to a pod that asked for none.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility NVIDIA_REQUIRE_CUDA="cuda>=13.0"
# Without a GPU it should fail, and not serve on the CPU.
ENV ATTND_DEVICE=cuda:0
USER 10001:10001

# A separate stage, so that a change to attnd does not download these again. PyPI's PyTorch
# includes the CUDA libraries that it needs.
FROM python AS torch
# Or vLLM, which pins a PyTorch of its own.
ARG FRAMEWORK=torch
RUN pip install --no-cache-dir --no-compile "$FRAMEWORK" transformers

# The Python package's extension, for the libattnd of the worker's base.
# hadolint ignore=DL3006
FROM build-${WORKER_BASE} AS binding
RUN apt-get update \
 && apt-get install --yes --no-install-recommends python3-dev \
 && rm -rf /var/lib/apt/lists/* \
 && cmake -B build -DATTND_PYTHON=ON \
 && cmake --build build --target binding \
 && cmake --install build --component binding --prefix /binding

FROM torch AS package
COPY --from=binding /binding /binding
WORKDIR /src
COPY . .
RUN pip install --no-cache-dir --no-compile '.[hf]' \
      --config-settings wheel.cmake=false --config-settings wheel.py-api=py3 \
 && native=$(echo /opt/venv/lib/python3*/site-packages/attnd)/_native \
 && cp -r /binding "$native" \
 && ln -s /usr/local/bin/attnd /usr/local/lib/libattnd.so "$native"

# hadolint ignore=DL3006
FROM ${WORKER_BASE} AS worker
USER 0
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates python3 \
 && rm -rf /var/lib/apt/lists/*
COPY --from=package /opt/venv /opt/venv
COPY examples /opt/examples
# A private daemon, where a worker starts one, should go to the GPU of its tensors.
ENV PATH=/opt/venv/bin:$PATH ATTND_DEVICE=""
# On a GPU, PyTorch would give some operators to Triton, which needs a C compiler.
ENV TORCH_DISABLE_NATIVE_JIT=1
USER 10001:10001
HEALTHCHECK NONE
ENTRYPOINT ["tini", "--"]
CMD ["python", "/opt/examples/generate.py"]

# vLLM compiles kernels as it starts, and keeps them in its home.
FROM worker AS vllm
USER 0
RUN { command -v vllm || ! echo "this target needs --build-arg FRAMEWORK=vllm==0.36.0"; } \
 && apt-get update \
 && apt-get install --yes --no-install-recommends g++ python3-dev \
 && rm -rf /var/lib/apt/lists/*
USER 10001:10001
EXPOSE 8000
ENTRYPOINT ["tini", "--", "vllm"]
CMD ["serve", "--help"]

# What `docker build .` makes.
FROM cuda
