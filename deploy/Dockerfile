# From the repository's root: docker build --file deploy/Dockerfile --tag asyncluster .
# Master, workers and clients need the same minor version of Python.
ARG PYTHON=3.13
FROM python:${PYTHON}-slim

# What your actors import, as in --build-arg PACKAGES="torch gymnasium". Your own modules travel with the job.
ARG PACKAGES=""
RUN --mount=target=/source pip install --no-cache-dir /source ${PACKAGES}
COPY examples /opt/examples

# A number, so that Kubernetes can tell that it is not root. Some libraries want it to have a name too.
RUN useradd --uid 10001 --user-group --home-dir /tmp --no-create-home asyncluster
USER 10001:10001
WORKDIR /tmp
ENV PYTHONUNBUFFERED=1
CMD ["asyncluster", "--help"]
