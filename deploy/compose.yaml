# Outrider on a CPU, with its traces in Jaeger at http://127.0.0.1:16686.
# For a GPU, add `-f deploy/compose.gpu.yaml`.
name: outrider
services:
  outrider:
    image: outrider-cpu:0.1.0
    build:
      context: ..
      target: cpu
    environment:
      MODEL_ID: ${MODEL_ID:-HuggingFaceTB/SmolLM2-135M-Instruct}
      HF_TOKEN:
      OTLP_ENDPOINT: http://collector:4317
      OTLP_SERVICE_NAME: outrider
      JSON_OUTPUT: "true"
    ports: ["127.0.0.1:3000:80"]
    volumes: ["data:/data"]
    stop_grace_period: 100s # the drain may take 90
    healthcheck:
      test: [CMD, curl, --fail, --silent, http://127.0.0.1/health]
      start_period: 30m
      start_interval: 2s
    depends_on: [collector]
  collector:
    image: otel/opentelemetry-collector:0.135.0
    command: [--config=/etc/collector.yaml]
    volumes: ["./collector.yaml:/etc/collector.yaml:ro"]
    depends_on: [jaeger]
  jaeger:
    image: jaegertracing/jaeger:2.10.0
    ports: ["127.0.0.1:16686:16686"]
volumes:
  data:
