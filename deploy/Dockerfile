# From the repository's root:  docker build -f deploy/Dockerfile --build-arg VLLM_VERSION=0.31.0 -t ctx-engine .
ARG VLLM_VERSION=0.36.0
ARG BASE_IMAGE=vllm/vllm-openai:v${VLLM_VERSION}
FROM ${BASE_IMAGE}

COPY . /tmp/ctx-engine
RUN python3 -m pip install --no-cache-dir /tmp/ctx-engine && rm -rf /tmp/ctx-engine

# The image's own entry point, `vllm serve`, stays.
ENV CTX_ENGINE=1
