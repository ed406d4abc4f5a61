# Any image with Python 3.11 or later as `python`, its venv module, glibc and a shell.
ARG BASE=python:3.12.11-slim-bookworm

FROM ${BASE} AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY routing routing
COPY authz authz
COPY proxy proxy
COPY vwgate vwgate
COPY examples examples
RUN python -m venv /opt/vwgate \
    && /opt/vwgate/bin/pip install --no-cache-dir --constraint constraints.txt ".[archive]" \
    && /opt/vwgate/bin/pip uninstall --yes pip \
    && rm -r /opt/vwgate/lib/python*/site-packages/vwgate/sandbox /opt/vwgate/lib/python*/site-packages/vwgate_examples

FROM ${BASE}
COPY --from=build /opt/vwgate /opt/vwgate
USER 65532:65532
EXPOSE 6443
ENTRYPOINT ["/opt/vwgate/bin/vwgate"]
CMD ["--help"]
