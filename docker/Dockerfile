# Build from the repository's root: docker build -f docker/Dockerfile .
# Add --build-arg EXTRAS=[generate,postgresql] for the worker, which needs torch and not Faust.
FROM python:3.14-slim-trixie AS build
ARG EXTRAS="[kafka,postgresql]"
# Faust has no wheel for Linux on ARM, so it is compiled there.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY pyproject.toml README.md ./
COPY core core
COPY evaluation evaluation
COPY stream stream
RUN python -m venv /opt/blockmark && /opt/blockmark/bin/pip install --no-cache-dir ".${EXTRAS}"

FROM python:3.14-slim-trixie
COPY --from=build /opt/blockmark /opt/blockmark
# Everything that is written at run time goes to /cache and /data, so the rest may be mounted read-only.
# Any user may write them, and a new volume takes over that mode, because the container may run under any id.
RUN useradd --uid 10001 --no-create-home --home-dir /cache blockmark && install -d -m 1777 /cache /data
WORKDIR /data
ENV PATH=/opt/blockmark/bin:$PATH \
    HOME=/cache \
    USER=blockmark \
    HF_HOME=/cache/huggingface \
    NUMBA_CACHE_DIR=/cache/numba \
    SQLITE_TMPDIR=/data \
    BLOCKMARK_KEYS=/run/secrets/keyring/keys.json
USER 10001
ENTRYPOINT ["blockmark"]
CMD ["--help"]
