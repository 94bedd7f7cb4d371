# Build from the repository's root: docker build -f docker/Dockerfile .
# Add --build-arg EXTRAS=[generate,postgresql] for the worker, which needs torch and not Faust.
FROM python:3.14-slim-trixie AS build
ARG EXTRAS="[kafka,postgresql]"
WORKDIR /source
COPY pyproject.toml README.md ./
COPY core core
COPY evaluation evaluation
COPY stream stream
RUN python -m venv /opt/blockmark && /opt/blockmark/bin/pip install --no-cache-dir ".${EXTRAS}"

FROM python:3.14-slim-trixie
COPY --from=build /opt/blockmark /opt/blockmark
RUN useradd --uid 10001 --create-home blockmark && install -d -m 1777 /cache
# Everything that is written at run time goes to /cache, so the rest may be mounted read-only.
ENV PATH=/opt/blockmark/bin:$PATH \
    HOME=/cache \
    USER=blockmark \
    HF_HOME=/cache/huggingface \
    NUMBA_CACHE_DIR=/cache/numba \
    BLOCKMARK_KEYS=/run/secrets/keyring/keys.json
USER 10001
ENTRYPOINT ["blockmark"]
CMD ["--help"]
