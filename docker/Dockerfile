# Build it from the repository's root: docker build -f docker/Dockerfile -t banyan .
# torch's wheels bring CUDA's libraries, and the NVIDIA Container Toolkit brings the driver.
FROM python:3.11-slim-bookworm

# Triton compiles a small C launcher at run time. tini is there because the watchdog cannot kill process 1.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev tini \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir torch==2.13.0

COPY pyproject.toml README.md LICENSE /src/
COPY python /src/python
COPY sgl-kernel /src/sgl-kernel
RUN pip install --no-cache-dir torch==2.13.0 /src && rm -rf /src

# /cache holds downloaded models and compiled kernels, and /data files, batches and stored responses.
RUN useradd --uid 10001 --no-create-home --home-dir /cache banyan && install -d -o banyan -g banyan /cache /data
USER 10001:10001
ENV HOME=/cache XDG_DATA_HOME=/data
VOLUME ["/cache", "/data"]

EXPOSE 30000
HEALTHCHECK --start-period=30m --interval=10s --timeout=5s \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:30000/health')"]
ENTRYPOINT ["tini", "--", "banyan", "serve", "--host", "0.0.0.0"]
