# Build from the repository's root: docker build --file deploy/Dockerfile .
# Any Debian or Ubuntu image whose python3 is 3.11 to 3.13 and has pip will do as the base.
ARG BASE_IMAGE=python:3.11.13-slim-bookworm
FROM ${BASE_IMAGE}
USER root

# The two GL libraries let MuJoCo render without a screen, on a CPU and on a GPU. Some KubeRay releases probe with wget.
ARG SYSTEM_PACKAGES="libosmesa6 libegl1 libopengl0 wget"
ARG APT_PACKAGES=""
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends $SYSTEM_PACKAGES $APT_PACKAGES \
    && rm -rf /var/lib/apt/lists/*

# Ubuntu has only python3, and jobs are often submitted as `python ...`.
RUN command -v python || ln -s "$(command -v python3)" /usr/local/bin/python

# EGL finds NVIDIA's driver only through a vendor file, which not every runtime mounts. Without a driver it is ignored.
RUN mkdir -p /etc/glvnd/egl_vendor.d \
    && echo '{"file_format_version": "1.0.0", "ICD": {"library_path": "libEGL_nvidia.so.0"}}' \
        > /etc/glvnd/egl_vendor.d/10_nvidia.json
# GKE mounts the driver at /usr/local/nvidia. NVIDIA's own runtime mounts its EGL only for `graphics`.
ENV PATH=${PATH}:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+${LD_LIBRARY_PATH}:}/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PIP_BREAK_SYSTEM_PACKAGES=1

# Dependencies have a layer of their own, which an empty package with Volery's metadata pulls in.
WORKDIR /opt/volery/dependencies
COPY pyproject.toml constraints.txt ./
ARG REQUIREMENTS=".[atari,mujoco,onnx,report,s3,search,video]"
ARG TORCH_INDEX=""
RUN mkdir src && touch README.md LICENSE \
    && if [ -n "$TORCH_INDEX" ]; then \
        python3 -m pip install --constraint constraints.txt --no-deps --index-url "$TORCH_INDEX" torch; fi \
    && python3 -m pip install --constraint constraints.txt $REQUIREMENTS \
    && python3 -m pip uninstall --yes volery

ARG PIP_PACKAGES=""
RUN if [ -n "$PIP_PACKAGES" ]; then python3 -m pip install $PIP_PACKAGES; fi

WORKDIR /opt/volery
COPY pyproject.toml README.md LICENSE deploy/entrypoint.py ./
COPY src/volery src/volery
COPY actors src/volery/actors
COPY common src/volery/common
COPY learner src/volery/learner
COPY replay_server src/volery/replay_server
# COPY keeps modes, and a checkout made with umask 077 is closed to every other user.
RUN chmod -R a+rX . && python3 -m pip install --no-deps .

# Any user id may use this home. Without the file in it, a Ray head asks cloud metadata addresses where it is.
RUN mkdir -p /home/volery /project /runs && chmod 1777 /home/volery /project /runs \
    && echo '{}' > /home/volery/ray_bootstrap_config.yaml
# There is no C compiler, which torch's Triton kernels would need, in an environment's process too.
ENV HOME=/home/volery USER=volery VOLERY_RUNS=/runs PYTHONUNBUFFERED=1 TORCH_DISABLE_NATIVE_JIT=1 \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled RAY_ENABLE_UV_RUN_RUNTIME_ENV=0 \
    RAY_process_group_cleanup_enabled=1 RAY_worker_niceness=0 RAY_JOB_STOP_WAIT_TIME_S=45
USER 1000:1000
WORKDIR /project
ENTRYPOINT ["python3", "/opt/volery/entrypoint.py"]
CMD ["--help"]
