# The router and the shards as two containers. They share a socket folder, and must run as one
# user: a shard's socket is private to it. Give both a --revision, or a restart may fetch a newer one.
apiVersion: v1
kind: Pod
metadata:
  name: outrider-split
spec:
  terminationGracePeriodSeconds: 105
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    fsGroup: 1000
  containers:
    - name: router
      image: outrider-router:0.1.0
      args:
        - --only-run=router
        - --model-id=HuggingFaceTB/SmolLM2-135M-Instruct
        - --num-shard=1
        - --shard-uds-path=/run/outrider/shard
        - --port=3000
      ports:
        - { name: http, containerPort: 3000 }
      readinessProbe:
        httpGet: { path: /health, port: http }
        periodSeconds: 2
      livenessProbe:
        httpGet: { path: /live, port: http }
        timeoutSeconds: 10
        failureThreshold: 6
      lifecycle: &pause # until no new connections come
        preStop:
          exec:
            command: [sleep, "5"]
      volumeMounts: &mounts
        - { name: sockets, mountPath: /run/outrider }
        - { name: data, mountPath: /data }
    - name: shards
      image: outrider:0.1.0
      args:
        - --only-run=shards
        - --model-id=HuggingFaceTB/SmolLM2-135M-Instruct
        - --num-shard=1
        - --shard-uds-path=/run/outrider/shard
      resources:
        limits:
          nvidia.com/gpu: 1
      lifecycle: *pause
      volumeMounts: *mounts
  volumes:
    - { name: sockets, emptyDir: {} }
    - { name: data, emptyDir: {} }
