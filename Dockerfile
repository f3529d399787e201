# The server and its workers. The agent is installed beside the model, not here.
# The full image has the compiler for the C libraries.
FROM python:3.12 AS build
COPY . /source
RUN python -m venv /opt/layerdiff \
    && /opt/layerdiff/bin/pip install --no-cache-dir "/source[server,postgres,s3]"

FROM python:3.12-slim
RUN useradd --uid 10001 --user-group --no-create-home layerdiff \
    && install -d -o layerdiff -g layerdiff -m 0700 /data
COPY --from=build /opt/layerdiff /opt/layerdiff
ENV PATH=/opt/layerdiff/bin:$PATH LAYERDIFF_DIR=/data PYTHONUNBUFFERED=1
USER 10001
VOLUME /data
EXPOSE 8470
# http.client, unlike urllib, ignores the proxy variables that Docker may pass in.
HEALTHCHECK --interval=10s --timeout=10s --start-period=30s CMD ["python", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8470); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
CMD ["layerdiff", "serve", "--host", "0.0.0.0", "--port", "8470"]
