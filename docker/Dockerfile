# Every stack is built from this file. kernlane passes the stack's base, and a context of two files:
# lock.txt, the stack's lock, and requirements.txt, the project's extra packages.
# The image holds no project source, so an edit to the code never rebuilds it.
ARG BASE_IMAGE=docker.io/library/ubuntu:24.04
FROM ${BASE_IMAGE}

# Triton compiles a launcher at run time. The other tools are for a project's `build`, whose setup.py
# often asks git for a version. nvcc comes with the base.
# A distribution drops old package versions from its archive, so pinning them would break the build.
# hadolint ignore=DL3008
RUN --mount=type=secret,id=ca \
    if [ -s /run/secrets/ca ]; then set -- -o Acquire::https::CaInfo=/run/secrets/ca -o APT::Sandbox::User=root; fi \
    && apt-get "$@" update \
    && DEBIAN_FRONTEND=noninteractive apt-get "$@" install --yes --no-install-recommends \
        ca-certificates ccache cmake g++ git make ninja-build python3 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:${PATH}

# Secret mounts reach no layer and no history, as a build argument would.
COPY lock.txt /opt/stack/
RUN --mount=type=secret,id=ca --mount=type=secret,id=pip \
    PIP_CONFIG_FILE=/run/secrets/pip pip install --no-cache-dir --require-hashes --no-deps \
        --only-binary :all: --requirement /opt/stack/lock.txt

# Without the constraints, a package such as torchvision would bring another torch.
COPY requirements.txt /opt/stack/
RUN --mount=type=secret,id=ca --mount=type=secret,id=pip \
    sed -En 's/^((torch|triton)==[^ ;]+).*/\1/p' /opt/stack/lock.txt >/opt/stack/constraints.txt \
    && PIP_CONFIG_FILE=/run/secrets/pip pip install --no-cache-dir \
        --constraint /opt/stack/constraints.txt --requirement /opt/stack/requirements.txt
