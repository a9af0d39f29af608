FROM python:3.15-slim

# PyPI's torch brings several GB of CUDA libraries; this index has the CPU build.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu

RUN useradd --create-home --uid 1000 user
USER 1000
ENV HOME=/home/user \
    PATH=/home/user/venv/bin:$PATH \
    PIP_NO_CACHE_DIR=1 \
    PYTHONUNBUFFERED=1

COPY --chown=1000:1000 constraints.txt /home/user/constraints.txt
RUN python -m venv /home/user/venv \
    && pip install --constraint /home/user/constraints.txt --index-url "$TORCH_INDEX" --no-deps torch

COPY --chown=1000:1000 . /home/user/source
RUN pip install --constraint /home/user/constraints.txt /home/user/source \
    && mkdir /home/user/work

WORKDIR /home/user/work
EXPOSE 7860
# As process 1, Python would ignore SIGTERM.
STOPSIGNAL SIGINT
HEALTHCHECK --start-period=60s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:7860', timeout=10)"]
CMD ["randombody", "demo", "--host", "0.0.0.0", "--port", "7860"]
