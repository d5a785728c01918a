FROM python:3.14-slim AS build
RUN python -m venv /opt/pathrank
WORKDIR /source
COPY pyproject.toml README.md deploy/constraints.txt ./
COPY schemas schemas
COPY models models
COPY workers workers
RUN /opt/pathrank/bin/pip install --no-cache-dir -c constraints.txt .

FROM python:3.14-slim
COPY --from=build /opt/pathrank /opt/pathrank
RUN useradd --uid 10001 --create-home pathrank
USER 10001
WORKDIR /home/pathrank
ENV PATH=/opt/pathrank/bin:$PATH
ENTRYPOINT ["pathrank"]
