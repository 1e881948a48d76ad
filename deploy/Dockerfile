# From the repository's root: docker build -f deploy/Dockerfile [--build-arg EXTRAS=compute] .
# With no extras it can be a relay or a bootstrap.
FROM python:3.11-slim
ARG EXTRAS=""
# vLLM's Triton compiles a little C as it starts.
RUN case "$EXTRAS" in *vllm*) apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists/*;; esac
RUN --mount=target=/source pip install --no-cache-dir uv \
    && uv pip install --system --no-cache --compile-bytecode --overrides /source/overrides.txt \
        "/source${EXTRAS:+[$EXTRAS]}" \
    && useradd --create-home --home-dir /data intellect
USER intellect
VOLUME /data
CMD ["intellect-node", "--help"]
