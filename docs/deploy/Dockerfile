# In a clone: docker build -f docs/deploy/Dockerfile -t rolegate .
FROM node:22-bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates curl git python3-venv tini \
  && rm -rf /var/lib/apt/lists/*

ARG PIP_NO_CACHE_DIR=1
COPY pyproject.toml README.md .ci/requirements-dev.txt /src/
COPY policies /src/policies
COPY service /src/service
RUN python3 -m venv /opt/rolegate \
  && /opt/rolegate/bin/pip install -qq -c /src/requirements-dev.txt '/src[gateway,postgres]' uv \
  && rm -rf /src
ENV PATH=/opt/rolegate/bin:$PATH

# This is the base image's user "node". Kubernetes' runAsNonRoot needs the number.
USER 1000:1000
WORKDIR /srv/gateway
EXPOSE 8000
HEALTHCHECK --start-period=30s CMD curl -fs --noproxy '*' http://127.0.0.1:8000/readyz \
  || curl -fsk --noproxy '*' https://127.0.0.1:8000/readyz
# tini passes signals on, and collects the processes that servers leave behind.
ENTRYPOINT ["tini", "-s", "--", "rolegate"]
CMD ["gateway", "run", "gateway.toml"]
