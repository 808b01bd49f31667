# Any Debian-like image with Python 3.11 to 3.14 as python3.
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS build
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ARG EXTRAS=""
ENV PATH=/opt/venv/bin:$PATH PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
# torch in a layer of its own: it is most of the image, and seldom changes.
COPY constraints.txt ./
RUN python3 -m venv /opt/venv \
    && pip install --no-cache-dir --index-url "${TORCH_INDEX}" torch==2.13.0
COPY pyproject.toml README.md LICENSE ./
COPY hyperparams hyperparams
COPY vecmask vecmask
RUN pip install --no-cache-dir --constraint constraints.txt ".${EXTRAS:+[${EXTRAS}]}"

FROM ${BASE_IMAGE}
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1 SDL_VIDEODRIVER=dummy
# The compiled kernels fit one kind of processor, so they cannot be built into the image. On the volume they
# outlast a container, also where the root is read-only.
ENV NUMBA_CACHE_DIR=/job/logs/.cache
COPY --from=build /opt/venv /opt/venv
RUN useradd --uid 1000 --no-create-home vecmask \
    && install -d -o vecmask -g vecmask /job/logs
USER 1000:1000
WORKDIR /job
VOLUME /job/logs
# The exec form: vecmask is process 1, and gets the SIGTERM of `docker stop` itself.
ENTRYPOINT ["vecmask"]
CMD ["--help"]
