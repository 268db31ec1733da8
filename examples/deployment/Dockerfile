# From the repository's root: docker build -f examples/deployment/Dockerfile -t vllm-radiance .
FROM vllm/vllm-openai:v0.36.0

COPY . /tmp/radiance-hooks
RUN python3 -m pip install --no-cache-dir /tmp/radiance-hooks && rm -r /tmp/radiance-hooks

# The build fails if a target has moved in this vLLM release.
RUN radiance-hooks run -- radiance-hooks doctor

ENV RADIANCE_LOG_FORMAT=json
ENTRYPOINT ["radiance-hooks", "run", "--", "vllm", "serve"]
