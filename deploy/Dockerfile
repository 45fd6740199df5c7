# From the repository's root: docker build -f deploy/Dockerfile -t attnpolicy .
FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY attnpolicy attnpolicy
COPY serving serving
COPY training training
RUN python -m venv /opt/attnpolicy && /opt/attnpolicy/bin/pip install --no-cache-dir .

FROM python:3.12-slim
COPY --from=build /opt/attnpolicy /opt/attnpolicy
ENV PATH=/opt/attnpolicy/bin:$PATH
RUN useradd --uid 10001 --user-group --create-home attnpolicy
USER 10001:10001
WORKDIR /home/attnpolicy
EXPOSE 50051
ENTRYPOINT ["attnpolicy"]
CMD ["serve", "pong", "--listen", "0.0.0.0:50051", "--token-file", "/run/secrets/token", \
     "--tls-cert", "/run/secrets/tls.crt", "--tls-key", "/run/secrets/tls.key"]
