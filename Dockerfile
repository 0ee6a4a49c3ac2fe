# Targets: cpu (the default), cuda and fit. See docs/deployment.md.
ARG PYTHON_IMAGE=python:3.11.16-slim-trixie

FROM ${PYTHON_IMAGE} AS wheel
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY calibration_jobs calibration_jobs
COPY cli cli
COPY client client
COPY models models
COPY service service
COPY src src
RUN python -m pip wheel --no-deps --wheel-dir /wheels .


FROM ${PYTHON_IMAGE} AS base
# Such as heic,codecs.
ARG EXTRAS=""
COPY --from=wheel /wheels /wheels
RUN python -m venv /opt/venv
# ONNX Runtime would otherwise report its use to its maker.
ENV PATH=/opt/venv/bin:$PATH ORT_DISABLE_TELEMETRY=1
RUN --mount=type=cache,target=/root/.cache/pip \
    pip install "$(echo /wheels/*.whl)[s3${EXTRAS:+,$EXTRAS}]"
# A new Docker volume takes its owner from the folder that it covers.
RUN install -d -o 10001 -g 10001 /models /state
ENTRYPOINT ["laplace-serve"]


FROM base AS fit
# The default torch brings several GB of CUDA libraries. PyTorch's own index has a build without.
ARG TORCH_INDEX=""
RUN --mount=type=cache,target=/root/.cache/pip \
    pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch==2.14.1 torchvision==0.29.1 \
    && pip install "$(echo /wheels/*.whl)[hf,demo,parquet]"
# Any user id will do: caches need a home, and torch asks for a name.
ENV HOME=/tmp USER=laplace-serve NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
CMD ["fit", "--help"]


FROM base AS server
ENV LAPLACE_SERVE_BUNDLE=/models \
    LAPLACE_SERVE_STATE_DIR=/state \
    LAPLACE_SERVE_HOST=0.0.0.0 \
    LAPLACE_SERVE_PORT=8000
VOLUME /state
EXPOSE 8000
# Unlike urllib, http.client ignores the proxy variables that Docker may pass in.
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s CMD ["python", "-c", "\
import http.client, os; \
server = http.client.HTTPConnection('127.0.0.1', int(os.environ['LAPLACE_SERVE_PORT'])); \
server.request('GET', '/readyz'); \
raise SystemExit(server.getresponse().status != 200)"]
CMD ["serve"]


FROM server AS cuda
# Both packages own the same folder, and side by side they lose CUDA.
# The extras bring the CUDA and cuDNN libraries that this release was built for.
# docs/deployment.md lists the GPUs that it has kernels for.
RUN --mount=type=cache,target=/root/.cache/pip \
    pip uninstall --yes onnxruntime \
    && pip install "onnxruntime-gpu[cuda,cudnn]==1.32.0" \
    && python -c "import onnxruntime as o; assert 'CUDAExecutionProvider' in o.get_available_providers()"
# With no GPU, refuse to start rather than serve slowly.
ENV HOME=/tmp LAPLACE_SERVE_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001


FROM server AS cpu
# For the cache of `fit`. Set before an install, it would put pip's cache into the image.
ENV HOME=/tmp
USER 10001:10001
