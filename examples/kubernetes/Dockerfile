# Builds the daemon's image. Run this at the top of a clone:
#   docker build -f examples/kubernetes/Dockerfile -t meshdog .
# Your training image needs the same `pip install`, so that `import watchdog` works.
FROM python:3.12-slim
COPY . /src
RUN pip install --no-cache-dir '/src[stacks]' && rm -r /src
# This makes NVIDIA's container runtime add the NVML library.
ENV NVIDIA_DRIVER_CAPABILITIES=utility
ENTRYPOINT ["meshdog"]
CMD ["daemon"]
