# vLLM's server with rustnet, from the wheel that `make dist` builds:
#
#     docker build --tag vllm-rustnet --file examples/Dockerfile dist
#     docker run --gpus all --network host --ipc host --device /dev/infiniband --ulimit memlock=-1 \
#         vllm-rustnet MODEL
ARG VLLM_VERSION=v0.26.0
FROM vllm/vllm-openai:${VLLM_VERSION}

# The versions must be those of whichever Ubuntu the image has.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

# pip takes the wheel for the CPU architecture.
# hadolint ignore=DL3013
RUN --mount=type=bind,target=/wheels \
    python3 -m pip install --no-cache-dir --no-index --only-binary :all: --find-links /wheels rustnet \
    && rustnet install

# vLLM never reads NCCL's asynchronous error, so the process has to end for a restart to happen.
ENV NCCL_NET_PLUGIN=librustnet.so NCCL_NET=rustnet NCCL_RUSTNET_EXIT_AFTER_ERROR=10

# On a node with broken multicast, only a launcher can keep FlashInfer from binding it.
ENTRYPOINT ["rustnet", "run", "--", "vllm", "serve"]
