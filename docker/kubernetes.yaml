# Push the image to your registry, name it below, and then:
#   kubectl create secret generic banyan --from-literal=api-key=...
#   kubectl apply -f docker/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: banyan
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 } # an update needs no spare GPU
  selector:
    matchLabels: { app: banyan }
  template:
    metadata:
      labels: { app: banyan }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "30000" }
    spec:
      terminationGracePeriodSeconds: 130 # more than --shutdown-delay and --shutdown-timeout together
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: banyan
          image: registry.example.com/banyan:0.2.0
          args:
            - --model-path=Qwen/Qwen3-8B
            - --api-key=$(API_KEY)
            - --max-queued-requests=1024
            - --shutdown-delay=10 # it serves on until every node has dropped this pod from the Service
            - --shutdown-timeout=110
          env:
            - name: API_KEY
              valueFrom:
                secretKeyRef: { name: banyan, key: api-key }
          ports:
            - { name: http, containerPort: 30000 }
          startupProbe: # half an hour to download, load and compile
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            failureThreshold: 360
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
          resources:
            requests: { cpu: "4", memory: 16Gi }
            limits: { nvidia.com/gpu: "1" }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: cache, emptyDir: {} } # a persistent volume saves each new pod the download
        - { name: data, emptyDir: {} } # files, batches and stored responses are this pod's own, and end with it
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: banyan
spec:
  selector: { app: banyan }
  ports:
    - { name: http, port: 30000, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: banyan
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: banyan }
