# One model on two machines of eight GPUs each. It needs the LeaderWorkerSet controller (kubernetes-sigs/lws).
# Push the image to your registry, name it below, and then:
#   kubectl create secret generic banyan --from-literal=api-key=...
#   kubectl apply -f docker/leaderworkerset.yaml
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: banyan-group
spec:
  replicas: 1
  startupPolicy: LeaderCreated # the leader is not ready until its workers have joined
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart # ranks start and end together
    leaderTemplate:
      metadata:
        labels: { app: banyan-group, role: leader }
        annotations: { prometheus.io/scrape: "true", prometheus.io/port: "30000" }
      spec:
        <<: &pod
          terminationGracePeriodSeconds: 130
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            fsGroup: 10001
            seccompProfile: { type: RuntimeDefault }
          volumes:
            - { name: cache, emptyDir: {} } # each pod downloads the whole checkpoint: a shared volume saves that
            - { name: data, emptyDir: {} }
            - { name: tmp, emptyDir: {} }
            - { name: shm, emptyDir: { medium: Memory } } # for NCCL
        containers:
          - <<: &container
              name: banyan
              image: registry.example.com/banyan:0.2.0
              args:
                - --model-path=deepseek-ai/DeepSeek-V3
                - --tp-size=8
                - --pp-size=2
                - --nnodes=$(LWS_GROUP_SIZE)
                - --node-rank=$(LWS_WORKER_INDEX)
                - --dist-init-addr=$(LWS_LEADER_ADDRESS):29500
                - --dist-timeout=900 # the other pod may still be pulling the image
                - --api-key=$(API_KEY)
                - --shutdown-delay=10
                - --shutdown-timeout=110
              env:
                - name: API_KEY
                  valueFrom:
                    secretKeyRef: { name: banyan, key: api-key }
              resources:
                requests: { cpu: "32", memory: 128Gi }
                limits: { nvidia.com/gpu: "8" }
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: { drop: [ALL] }
              volumeMounts:
                - { name: cache, mountPath: /cache }
                - { name: data, mountPath: /data }
                - { name: tmp, mountPath: /tmp }
                - { name: shm, mountPath: /dev/shm }
            ports:
              - { name: http, containerPort: 30000 }
            startupProbe: # two hours to download, load and compile
              httpGet: { path: /health, port: http }
              periodSeconds: 10
              failureThreshold: 720
            readinessProbe:
              httpGet: { path: /ready, port: http }
              periodSeconds: 3
              timeoutSeconds: 3
              failureThreshold: 2
            livenessProbe:
              httpGet: { path: /health, port: http }
              periodSeconds: 10
              timeoutSeconds: 5
              failureThreshold: 6
    workerTemplate: # a worker serves no HTTP, and exits when any rank does
      metadata:
        labels: { app: banyan-group, role: worker }
      spec:
        <<: *pod
        containers:
          - *container
---
apiVersion: v1
kind: Service
metadata:
  name: banyan-group-http # the controller takes the set's own name for a headless Service
spec:
  selector: { app: banyan-group, role: leader }
  ports:
    - { name: http, port: 30000, targetPort: http }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy # the ranks' ports have no authentication, so only the set's own pods may reach them
metadata:
  name: banyan-group
spec:
  podSelector:
    matchLabels: { app: banyan-group }
  ingress:
    - from:
        - podSelector:
            matchLabels: { app: banyan-group }
    - ports:
        - { port: 30000 }
