# From the repository's root: docker build -f launch/Dockerfile -t distkge .
FROM python:3.12-slim
# Triton builds its launchers with a C compiler.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md /src/
COPY distkge /src/distkge
RUN pip install --no-cache-dir "/src[s3]"
COPY launch/node.sh /usr/local/bin/distkge-node
RUN useradd --create-home --uid 1000 distkge
USER 1000
WORKDIR /home/distkge
ENTRYPOINT ["distkge-node"]
