groups:
  - name: banyan
    rules:
      - alert: BanyanReplicaDown
        expr: up{job="banyan"} == 0
        for: 10m
        annotations:
          summary: "{{ $labels.instance }} is down, or is still loading."
      - alert: BanyanQueueFull
        expr: rate(banyan:num_refused_requests_total[1m]) > 0
        for: 5m
        annotations:
          summary: "{{ $labels.instance }} refuses requests. Add a replica, or raise --max-queued-requests."
      - alert: BanyanRequestsFail
        expr: increase(banyan:num_failed_requests_total[5m]) > 0
        annotations:
          summary: "The engine of {{ $labels.instance }} has failed requests."
