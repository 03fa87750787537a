# Two replicas, one on each of two GPUs, behind nginx, with Prometheus and Grafana.
#   MODEL=Qwen/Qwen3-8B API_KEY=... docker compose -f docker/compose.yaml up --build
name: banyan

x-replica: &replica
  build: { context: .., dockerfile: docker/Dockerfile }
  command:
    - --model-path=${MODEL:?Set MODEL to a hub id}
    - --api-key=${API_KEY:?Set API_KEY to the key that clients must send}
    - --max-queued-requests=1024
    - --shutdown-delay=2
    - --shutdown-timeout=110
  environment: [HF_TOKEN]
  volumes:
    - cache:/cache
    - data:/data # shared, so that either replica knows every file, batch and stored response
  stop_grace_period: 120s
  restart: unless-stopped

services:
  replica-a:
    <<: *replica
    deploy: { resources: { reservations: { devices: [{ driver: nvidia, device_ids: ["0"], capabilities: [gpu] }] } } }
  replica-b:
    <<: *replica
    deploy: { resources: { reservations: { devices: [{ driver: nvidia, device_ids: ["1"], capabilities: [gpu] }] } } }

  nginx:
    image: nginx:stable-alpine
    volumes: ["./nginx.conf:/etc/nginx/nginx.conf:ro"]
    ports: ["30000:8080"]
    depends_on: [replica-a, replica-b]
    stop_grace_period: 120s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v2.53.0
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:11.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/banyan.json
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/banyan.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/banyan.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/banyan.json:ro
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]
    restart: unless-stopped

volumes: { cache: {}, data: {}, prometheus: {} }
