# BASE is any image with Python 3.11 or later and its venv module.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
COPY . /src
RUN sh /src/platforms/container/install.sh

FROM ${BASE}
COPY --from=build /opt/bids_wrapi /opt/bids_wrapi
ENV PATH=/opt/bids_wrapi/bin:$PATH
ENTRYPOINT ["bids_wrapi"]
