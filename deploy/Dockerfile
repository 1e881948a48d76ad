# From the repository's root: docker build -f deploy/Dockerfile [--build-arg EXTRAS=compute] .
# With no extras it can be a relay or a bootstrap.
FROM python:3.11-slim
ARG EXTRAS=""
RUN --mount=target=/source pip install --no-cache-dir uv \
    && uv pip install --system --no-cache --compile-bytecode --overrides /source/overrides.txt \
        "/source${EXTRAS:+[$EXTRAS]}" \
    && useradd --create-home --home-dir /data intellect
USER intellect
VOLUME /data
CMD ["intellect-node", "--help"]
